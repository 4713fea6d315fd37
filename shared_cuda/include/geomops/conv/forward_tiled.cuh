// The gather-GEMM for float32, TF32, and 16-bit types on chips without wgmma. A block owns a band of a plan, and has a
// warp for every 32 outputs, up to four. It copies slabs of rows and of weights through a ring in shared memory, for
// the band's taps only. Blocks are small, so that each skips by itself and several on a multiprocessor hide each
// other's latencies. When bands are too few for that, several blocks split a band's taps, and their sums are added
// afterwards.
#pragma once

#include "geomops/conv/plan.cuh"
#include "geomops/conv/slab_product.cuh"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::conv {
namespace detail {

constexpr int kTiledWarps = 4;

template <typename Product>
__global__ void __launch_bounds__(kTiledWarps* kWarpSize, Product::kBlocks)
    tiled_kernel(const __grid_constant__ Plan plan, Rows features, PackedWeights weights,
                 Output<typename Product::T> out, int splits, int64_t split_stride) {
  constexpr int kStages = Product::kStages;
  extern __shared__ Granule ring[];
  begin_kernel();
  const int tile = blockIdx.x % weights.tiles, split = blockIdx.x / weights.tiles % splits,
            band = blockIdx.x / weights.tiles / splits;
  const int threads = blockDim.x, lane = threadIdx.x % kWarpSize,
            warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int stage_size = (kBand + threads) * kSlab, slabs = weights.granules_per_tap / kSlab;
  const uint32_t mask = plan.masks()[band];
  const bool mine = (mask >> lane & 1) && __popc(mask << (31 - lane)) % splits == split;

  // Every warp holds the input rows of the tap being copied, two in each lane, and those of the next one.
  LiveTaps ahead(plan, __ballot_sync(kAllLanes, mine));
  Pack<int, 2> inputs, next_inputs;
  bool more;
  const auto look_ahead = [&] {
    more = ahead.next();
    if (more)
      next_inputs = make_pack<2>([&](int i) { return plan.inputs(ahead.tap)[band * kBand + i * kWarpSize + lane]; });
  };
  look_ahead();

  // `extents` queues a byte for each stage in flight, oldest lowest: see SlabExtent.
  int slab = slabs, copied = 0;
  uint32_t fragments = 0, extents = 0;
  const Granule* source;
  const auto copy_next = [&](int stage) {
    if (slab == slabs && more) {
      slab = 0, inputs = next_inputs, source = weights.slab(tile, ahead.tap * slabs) + threadIdx.x;
      const auto present = make_pack<2>([&](int i) { return __ballot_sync(kAllLanes, inputs[i] >= 0); });
      fragments = (present[0] << 16 != 0) | (present[0] >> 16 != 0) << 1 | (present[1] << 16 != 0) << 2 |
                  (present[1] >> 16 != 0) << 3;
      look_ahead();
    }
    extents >>= 8;
    if (slab < slabs) {
      Granule* const target = ring + stage * stage_size;
      const Rows rest = features.from(slab * kSlab + lane % kSlab);
#pragma unroll 1
      for (int first = 8 * warp; first < kWarpSize; first += threads / kSlab) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int input = __shfl_sync(kAllLanes, inputs[i], first + lane / kSlab);
          ptx::copy_async<16>(target + (first + i * kWarpSize) * kSlab + in_slab(lane / kSlab, lane % kSlab),
                              rest.at(input), input >= 0 && rest.granules > 0);
        }
      }
#pragma unroll
      for (int i = 0; i < kSlab; ++i, source += threads)
        ptx::copy_async<16>(target + kBand * kSlab + i * threads + threadIdx.x, source, true);
      extents |= (fragments | min(kSlab, features.granules - slab * kSlab) << 4) << 8 * (kStages - 1);
      ++slab, ++copied;
    }
    ptx::commit_copies();
  };

  BandSums sums = {};
#pragma unroll 1
  for (int step = 1 - kStages, stage = 1, spare = 0; step < copied; ++step) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    copy_next(spare);
    const Granule* const rows = ring + stage * stage_size;
    if (step >= 0)
      Product::add(sums, rows, rows + (kBand + warp * kColumnGroup) * kSlab, {extents & 15, extents >> 4 & 15});
    spare = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  out.data += split * split_stride;
  if (split > 0) out.bias = nullptr;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = plan.outputs()[band * kBand + Product::row() + 8 * i];
    out.store(row, tile * threads + warp * kColumnGroup + 8 * Product::quarter(), sums[i / 2], i % 2);
  }
}

struct AddSplits {
  const float* sums;
  int splits;
  int64_t stride;
  float* out;

  __device__ void operator()(int64_t item) const {
    float total = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) total += sums[split * stride + item];
    out[item] = total;
  }
};

}  // namespace detail

template <typename Product, typename T>
void forward_tiled(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plan& plan) {
  constexpr int kMaxSplits = 14, kWantedWarps = 28;  // on each multiprocessor: over two rounds of them
  const int outputs = problem.weight.outputs, groups = ceil_div(outputs, kColumnGroup);
  const int width = ceil_div(groups, ceil_div(groups, detail::kTiledWarps)) * kColumnGroup;
  const int64_t bands = ceil_div(problem.table.rows, kBand), size = int64_t{problem.table.rows} * outputs;
  // 16-bit sums are rounded once, so they are never split.
  const int64_t wanted = sizeof(T) == 4 ? kWantedWarps * chip(on).multiprocessors / (bands * groups) : 1;
  const int splits = std::clamp<int64_t>(wanted, 1, std::clamp(plan.taps / 2, 1, kMaxSplits));

  const Packing weights(on, problem, width, round_up(features.granules, kSlab), Product::kLayout);
  const Scratch<T> split_sums(on, splits > 1 ? splits * size : 0);
  const Output<T> out{splits > 1 ? split_sums.data() : problem.out.data, weights.bias, outputs};
  const Grid grid{bands * splits * weights.tiles, dim3(width),
                  Product::kStages * (kBand + width) * kSlab * int{sizeof(Granule)}};
  launch<detail::tiled_kernel<Product>>(on, grid, plan, features, static_cast<const PackedWeights&>(weights), out,
                                        splits, size);
  if constexpr (sizeof(T) == 4) {
    if (splits > 1) parallel_for(on, size, detail::AddSplits{out.data, splits, size, problem.out.data});
  }
}

}  // namespace geomops::conv
