// Narrow 16-bit layers, whose cost is the gather. One block stays on each multiprocessor, with the weights of 32
// outputs in shared memory. Its warps take runs of 32 positions, and load their tensor-core operands straight from
// global memory, with no barrier.
//
// It needs no plan: neighbouring positions use each row several times, and the L1 cache serves all but the first. Given
// one, it skips the taps that a run lacks instead. Those add exact zeros, so the bits are the same either way.
//
// The product is transposed, weights first, and takes its terms in an order of its own: a lane loads one granule of a
// row, whose halves are, as they stand, the second operands of two instructions. Rows of one or two granules put four
// or two taps in each slab.
#pragma once

#include "geomops/conv/output.cuh"
#include "geomops/conv/plan.cuh"
#include "geomops/ptx/cp_async.cuh"
#include "geomops/ptx/ld.cuh"

namespace geomops::conv {
namespace detail {

constexpr int kDirectThreads = 512;

// Lane l has position l / 4 of each eight in a run, and granule l % 4 of each slab.
template <typename T>
struct DirectWarp {
  static constexpr int kOctets = 4, kRun = 8 * kOctets, kBatch = 3;
  using Inputs = Pack<uint32_t, kOctets>;
  using Gathered = Pack<Granule, kOctets>;

  const Table& table;
  const Granule* fragments;
  Rows features;  // from this lane's granule on
  int first_tap, taps_per_slab;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // `slabs` has a bit for each one to do. They go in batches, which puts a batch's rows and the next one's entries in
  // flight together.
  __device__ void convolve(int first, uint32_t slabs, int first_output, const Output<T>& out) const {
    const int* const column = table.neighbours + first + lane() / 4;
    const auto entries = [&](int slab) {
      const int* const mine = column + uint64_t{min(tap_of(slab), table.taps - 1u)} * uint32_t(table.rows);
      return make_pack<kOctets>([&](int i) { return uint32_t(__ldcs(mine + 8 * i)); });
    };
    float sums[kOctets][2][4] = {};
    auto coming = make_pack<kBatch>([&](int) { return pop(slabs); });
    auto inputs = make_pack<kBatch>([&](int i) { return entries(coming[i]); });
#pragma unroll 1
    while (coming[0] >= 0) {
      const auto batch = coming;
      const auto rows = make_pack<kBatch>([&](int i) { return gather(inputs[i], tap_of(batch[i]) < table.taps); });
      coming = make_pack<kBatch>([&](int) { return pop(slabs); });
      inputs = make_pack<kBatch>([&](int i) { return entries(coming[i]); });
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (batch[i] >= 0) add(sums, rows[i], batch[i]);
      }
    }
    const auto rows =
        make_pack<2 * kOctets>([&](int i) { return table.row(first + i / 2 * 8 + lane() % 4 * 2 + i % 2); });
    const int output = first_output + lane() / 4 * 4;
    const auto runs = make_pack<2 * kOctets>(
        [&](int i) { return make_pack<4>([&](int c) { return sums[i / 2][c / 2][c % 2 * 2 + i % 2]; }); });
    out.store(Patch<2 * kOctets, 1, 4>{rows, output, runs}, out.lines + output, {});
  }

 private:
  // Takes away the highest bit and returns its number, or -1.
  __device__ static int pop(uint32_t& bits) {
    const int highest = 31 - __clz(bits);
    bits &= ~(1u << (highest & 31));
    return highest;
  }

  // Past the last tap for slab -1.
  __device__ uint32_t tap_of(int slab) const { return first_tap + uint16_t(slab) * taps_per_slab; }

  __device__ Gathered gather(const Inputs& inputs, bool is_tap) const {
    const uint32_t limit = is_tap ? 1u << 31 : 0;
    return make_pack<kOctets>([&](int i) { return ptx::load_or_zero(features.at(inputs[i]), inputs[i] < limit); });
  }

  __device__ void add(float (&sums)[kOctets][2][4], const Gathered& rows, int slab) const {
#pragma unroll
    for (int f = 0; f < 4; ++f) {
      const Granule a = fragments[(4 * slab + f) * kWarpSize + lane()];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const Granule row = rows[i];
        ptx::mma<T>(sums[i][f / 2], {a.x, a.y, a.z, a.w}, {f % 2 ? row.z : row.x, f % 2 ? row.w : row.y});
      }
    }
  }
};

// With `masks`, the table is a plan's.
template <typename T>
__global__ void __launch_bounds__(kDirectThreads, 1)
    direct_kernel(const __grid_constant__ Table table, const int* masks, Rows features, PackedWeights weights,
                  Output<T> out) {
  using Warp = DirectWarp<T>;
  extern __shared__ Granule fragments[];
  begin_kernel();
  const int tile = blockIdx.x % weights.tiles, lane = Warp::lane(), granule = lane % weights.granules_per_tap;
  for (int at = threadIdx.x; at < weights.slabs * kColumnGroup * kSlab; at += blockDim.x) {
    ptx::copy_async<16>(fragments + at, weights.slab(tile, 0) + at, true);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();

  const int first_tap = granule < features.granules ? lane % kSlab / weights.granules_per_tap : table.taps;
  features = features.from(granule);
  // A stride that differs between lanes gets one instruction for an address, and a uniform one three.
  if (features.granules <= 0) features.stride = 0;
  const Warp warp{table, fragments, features, first_tap, kSlab / weights.granules_per_tap};
  // A warp's first run is fixed. It claims each later one a run ahead, from a counter that its tile's blocks share.
  const int runs = ceil_div(table.rows, Warp::kRun), shares = gridDim.x / weights.tiles;
  for (int run = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) * shares + blockIdx.x / weights.tiles;
       run < runs;) {
    const int claimed = lane == 0 ? atomicAdd(weights.counters + tile, 1) : 0;
    // The last run overlaps the one before it, and writes some of the same values again.
    const int first = min(run * Warp::kRun, table.rows - Warp::kRun);
    const uint32_t slabs = masks ? masks[first / kBand] : ~0u >> (32 - weights.slabs);
    warp.convolve(first, __shfl_sync(kAllLanes, slabs, 0), tile * kColumnGroup, out);
    run = kDirectThreads / kWarpSize * shares + __shfl_sync(kAllLanes, claimed, 0);
  }
}

}  // namespace detail

// Whether a layer's weights fit in shared memory, and its table has a whole run of rows.
inline bool is_narrow(int64_t rows, int64_t taps, int64_t inputs, int64_t outputs) {
  const int64_t padded_inputs = inputs > 16 ? 32 : inputs > 8 ? 16 : 8;
  return inputs <= 32 && outputs <= 64 && taps * padded_inputs <= 1024 && rows >= 32;
}

// For the layers that is_narrow() accepts. `planned` is a plan of one group, or null.
template <typename T>
void forward_direct(const Cuda& on, const Forward<T>& problem, const Rows& features, const int* planned) {
  const Packing<T> weights(on, problem, kColumnGroup, features.granules > 2 ? kSlab : features.granules,
                           SlabLayout::fragments);
  const int runs = ceil_div(problem.table.rows, detail::DirectWarp<T>::kRun);
  const int shares = std::clamp(chip(on).multiprocessors / weights.tiles, 1, runs);
  const Grid grid{shares * weights.tiles, detail::kDirectThreads,
                  weights.slabs * kColumnGroup * kSlab * int{sizeof(Granule)}};
  const Plan plan(problem.table, planned, 1, 0);
  const bool skips = planned && weights.granules_per_tap == kSlab;
  const Table table = skips ? Table{plan.inputs(0), plan.outputs(), plan.taps, plan.padded} : problem.table;
  launch<detail::direct_kernel<T>>(on, grid, table, skips ? plan.masks() : nullptr, features,
                                   static_cast<const PackedWeights&>(weights), Output<T>(problem, weights));
}

}  // namespace geomops::conv
