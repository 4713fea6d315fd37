// The gather-GEMM without wgmma. A block owns one band of a plan and a tile of outputs, with a warp for each 32 of
// them. Slabs of rows and weights pass through a ring in shared memory, for the band's taps only. Several blocks on a
// multiprocessor hide each other's latencies. When bands are too few for that, several blocks split a band's taps, and
// their sums are added afterwards.
#pragma once

#include "geomops/conv/passes.cuh"
#include "geomops/conv/slab_product.cuh"

namespace geomops::conv {

// Up to kWarps warps, in kStages stages. kBlocks blocks should fit on a multiprocessor.
template <int kWarps_, int kStages_, int kBlocks_>
struct BandTile {
  static constexpr int kWarps = kWarps_, kStages = kStages_, kBlocks = kBlocks_;
};

namespace detail {

struct Splits {
  int count;
  int64_t stride;  // between their sums
};

template <typename Product, typename Tile, typename T = typename Product::T>
__global__ void __launch_bounds__(Tile::kWarps* kWarpSize, Tile::kBlocks)
    tiled_kernel(const __grid_constant__ Plan plan, StagedRows<T, typename Product::Operand> features,
                 PackedWeights weights, const __grid_constant__ Output<T> out, Carry carry, Splits splits) {
  constexpr int kStages = Tile::kStages, kWeightCopies = kSlab * parts_of(Product::kLayout);  // by each thread
  extern __shared__ Granule ring[];
  begin_kernel();
  const int tile = blockIdx.x % weights.tiles, split = blockIdx.x / weights.tiles % splits.count;
  const int band = blockIdx.x / weights.tiles / splits.count, first_row = band * kBand;
  const int lane = threadIdx.x % kWarpSize, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int stage_size = kBand * kSlab + weights.slab_size, slabs = weights.granules_per_tap / kSlab;
  const uint32_t mask = plan.masks()[band];
  const bool mine = (mask >> lane & 1) && __popc(mask << (31 - lane)) % splits.count == split;

  // Every warp holds the band's input rows for the tap being copied, two in each lane, and those for the next one.
  LiveTaps ahead(plan, __ballot_sync(kAllLanes, mine));
  Pack<int, 2> inputs, next_inputs;
  bool more;
  const auto look_ahead = [&] {
    more = ahead.next();
    if (more)
      next_inputs = make_pack<2>([&](int i) { return plan.inputs(ahead.tap)[first_row + i * kWarpSize + lane]; });
  };
  look_ahead();

  // `extents` queues a byte for each stage in flight, oldest lowest: a slab's fragments and granules.
  int slab = slabs, copied = 0;
  uint32_t fragments = 0, extents = 0;
  const Granule* source;
  const auto copy_next = [&](int stage) {
    if (slab == slabs && more) {
      slab = 0, inputs = next_inputs, source = weights.slab(tile, (plan.first_tap + ahead.tap) * slabs) + threadIdx.x;
      fragments = present_fragments(inputs);
      look_ahead();
    }
    extents >>= 8;
    if (slab < slabs) {
      Granule* const target = ring + stage * stage_size;
      Granule* const rows = target + in_slab(lane / kSlab, lane % kSlab);
      const auto rest = features.from(slab * kSlab + lane % kSlab);
#pragma unroll 1
      for (int first = fragments ? 8 * warp : kWarpSize; first < kWarpSize; first += blockDim.x / kSlab) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int input = __shfl_sync(kAllLanes, inputs[i], first + lane / kSlab);
          rest.copy(rows + (first + i * kWarpSize) * kSlab, input, input >= 0 && rest.granules > 0);
        }
      }
#pragma unroll
      for (int i = 0; i < kWeightCopies; ++i, source += blockDim.x) {
        ptx::copy_async<16>(target + kBand * kSlab + i * blockDim.x + threadIdx.x, source, true);
      }
      extents |= (fragments | min(kSlab, features.granules - slab * kSlab) << 4) << 8 * (kStages - 1);
      ++slab, ++copied;
    }
    ptx::commit_copies();
  };

  BandSums<1> sums = {};
#pragma unroll 1
  for (int step = 1 - kStages, stage = 1, spare = 0; step < copied; ++step) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    copy_next(spare);
    const Granule* const ready = ring + stage * stage_size;
    if (extents & 15) {
      Product::add(
          sums, {ready, ready + (kBand + warp * kColumnGroup) * kSlab, weights.width, extents & 15, extents >> 4 & 15});
    }
    spare = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  if (carry.to) carry.to += split * splits.stride;
  store_band<Product>(sums, plan.outputs() + first_row, tile * weights.width + warp * kColumnGroup, out, carry);
}

template <typename T>
struct AddSplits {
  const float* sums;
  Splits splits;
  Output<T> out;

  __device__ void operator()(int64_t item) const {
    float total = 0;
#pragma unroll 4
    for (int split = 0; split < splits.count; ++split) total += sums[split * splits.stride + item];
    const uint32_t column = uint32_t(item) % out.columns;  // only a small result is split
    if (out.lines) total = fmaf(total, out.lines[column].x, out.lines[column].y);
    if (out.residual) total += widen(out.residual[item]);
    out.data[item] = T(out.relu && total < 0 ? 0 : total);
  }
};

}  // namespace detail

template <typename Product, typename Tile, typename T>
void forward_tiled(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plans& plans) {
  using Operand = typename Product::Operand;
  constexpr int kMaxSplits = 14, kWantedWarps = 28;  // on each multiprocessor: over two rounds of them
  const int outputs = problem.weight.outputs, across = ceil_div(outputs, kColumnGroup);
  const int warps = ceil_div(across, ceil_div(across, Tile::kWarps));
  const int64_t bands = ceil_div(problem.table.rows, kBand);
  // 16-bit products are cheap, and worth a trip through memory only where most of the chip would idle.
  const int wanted_warps = (sizeof(Operand) == 2 ? kWantedWarps / 2 : kWantedWarps) * chip(on).multiprocessors;
  const int64_t wanted = plans.groups == 1 ? wanted_warps / (bands * across) : 1;
  const detail::Splits splits{
      static_cast<int>(std::clamp<int64_t>(wanted, 1, std::clamp(problem.table.taps / 2, 1, kMaxSplits))),
      int64_t{problem.table.rows} * outputs};

  const auto rows = StagedRows<T, Operand>::of(features);
  const Packing<Operand> weights(on, problem, warps * kColumnGroup, round_up(rows.granules, kSlab), Product::kLayout);
  const Scratch<float> split_sums(on, splits.count > 1 ? splits.count * splits.stride : 0);
  const Output<T> out(problem, weights);
  const Grid grid{bands * splits.count * weights.tiles, dim3(warps * kWarpSize),
                  Tile::kStages * (kBand * kSlab + weights.slab_size) * int{sizeof(Granule)}};
  for_each_group(on, problem, plans, [&](const Plan& plan, int, const Carry& carry) {
    launch<detail::tiled_kernel<Product, Tile>>(on, grid, plan, rows, static_cast<const PackedWeights&>(weights), out,
                                                splits.count > 1 ? Carry{nullptr, split_sums.data()} : carry, splits);
  });
  if (splits.count > 1) parallel_for(on, splits.stride, detail::AddSplits<T>{split_sums.data(), splits, out});
}

}  // namespace geomops::conv
