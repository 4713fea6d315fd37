// The gather-GEMM of large 16-bit layers without wgmma. With one band a block, such a layer waits for its weights to
// come from the L2 cache, so here several bands share them, and each warp has a whole 64 x 64 tile of sums. That leaves
// registers for few warps, which must hide their own latencies: a warp loads the operands of one step of 16 channels
// while it multiplies those of the step before, across the barrier between stages too. A band skips a
// tap whole or not at all, since branches among the products cost more than the zeros that they spare.
#pragma once

#include "geomops/conv/passes.cuh"
#include "geomops/conv/slab_product.cuh"

namespace geomops::conv {

// kBands bands by kWarps warps of 64 outputs, in kStages stages of kSlabs slabs.
template <int kBands_, int kWarps_, int kSlabs_, int kStages_>
struct WideTile {
  static constexpr int kBands = kBands_, kWarps = kWarps_, kSlabs = kSlabs_, kStages = kStages_;
  static constexpr int kWidth = 64 * kWarps, kThreads = kBands * kWarps * kWarpSize, kDepth = kSlabs * kSlab;

  struct Stage {
    Granule rows[kBands][kBand * kDepth], weights[kSlabs][kWidth * kSlab];
  };

  __device__ static int in_band(int row, int granule) {
    return kSlabs == 1 ? in_slab(row, granule) : row * kDepth + (granule ^ row % 8);
  }
};

namespace detail {

// Walks down a block's taps and channels. A band's warps copy its rows, and all warps the weights.
template <typename Tile>
class StageLoader {
 public:
  int stages = 0;  // that it has copied

  __device__ StageLoader(const Plan& plan, const Rows& features, const PackedWeights& weights, int first_band, int tile)
      : plan_(plan),
        features_(features),
        weights_(weights),
        ahead_(plan, mask_of(plan, first_band)),
        first_row_((first_band + band()) * kBand),
        tile_(tile),
        done_(weights.granules_per_tap) {
    look_ahead();
  }

  __device__ static int band() { return threadIdx.x / kBandThreads; }

  // Returns whether this band has the stage's tap.
  __device__ bool copy_next(typename Tile::Stage& stage) {
    if (done_ == weights_.granules_per_tap) begin_tap();
    if (done_ < weights_.granules_per_tap) {
      const int column = threadIdx.x % Tile::kDepth;
      const Rows source = features_.from(done_ + column);
      const uint32_t limit = source.granules > 0 ? 1u << 31 : 0;
      Granule* const target = stage.rows[band()] + Tile::in_band(own_row(), column);
#pragma unroll
      for (int i = 0; i < kCopies && has_tap_; ++i) {
        ptx::copy_async<16>(target + i * kRowsAtOnce * Tile::kDepth, source.at(inputs_[i]), inputs_[i] < limit);
      }
#pragma unroll
      for (int i = 0; i < Tile::kWidth * Tile::kDepth; i += Tile::kThreads) {
        ptx::copy_async<16>(&stage.weights[0][0] + i + threadIdx.x, slabs_ + i, true);
      }
      slabs_ += Tile::kWidth * Tile::kDepth, done_ += Tile::kDepth, ++stages;
    }
    ptx::commit_copies();
    return has_tap_;
  }

 private:
  static constexpr int kBandThreads = Tile::kWarps * kWarpSize, kRowsAtOnce = kBandThreads / Tile::kDepth;
  static constexpr int kCopies = kBand / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0 && kRowsAtOnce <= kWarpSize);  // the swizzle repeats every eight rows

  __device__ static int own_row() { return threadIdx.x % kBandThreads / Tile::kDepth; }

  __device__ static uint32_t mask_of(const Plan& plan, int first_band) {
    uint32_t mask = 0;
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band) mask |= plan.masks()[first_band + band];
    return mask;
  }

  // Every warp holds its band's input rows for the next tap, two in each lane.
  __device__ void look_ahead() {
    more_ = ahead_.next();
    const int* const entries = plan_.inputs(ahead_.tap) + first_row_ + threadIdx.x % kWarpSize;
    if (more_) next_ = make_pack<2>([&](int i) { return entries[i * kWarpSize]; });
  }

  __device__ void begin_tap() {
    if (!more_) return;
    has_tap_ = __any_sync(kAllLanes, (next_[0] & next_[1]) >= 0);
    inputs_ = make_pack<kCopies>([&](int i) {
      return uint32_t(__shfl_sync(kAllLanes, next_[i * kRowsAtOnce / kWarpSize], i * kRowsAtOnce + own_row()));
    });
    slabs_ = weights_.slab(tile_, ahead_.tap * (weights_.granules_per_tap / kSlab)) + threadIdx.x, done_ = 0;
    look_ahead();
  }

  const Plan& plan_;
  const Rows& features_;
  const PackedWeights& weights_;
  LiveTaps ahead_;
  int first_row_, tile_, done_;
  bool more_, has_tap_ = false;
  Pack<int, 2> next_;
  Pack<uint32_t, kCopies> inputs_;
  const Granule* slabs_;
};

// mma's operands for 64 rows, 64 outputs and 16 channels.
struct StepOperands {
  uint32_t rows[kFragments][4], weights[4][4];

  template <typename Tile>
  __device__ void load(const typename Tile::Stage& stage, int band, int first_line, int step) {
    const int lane = threadIdx.x % kWarpSize;
    const Granule* const a = stage.rows[band] + Tile::in_band(lane % 16, 2 * step + lane / 16);
    const Granule* const b =
        stage.weights[step / 2] + in_slab(first_line + lane / 16 * 8 + lane % 8, step % 2 * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::load_matrices(rows[i], a + 16 * i * Tile::kDepth), ptx::load_matrices(weights[i], b + 16 * i * kSlab);
    }
  }

  template <typename T>
  __device__ void add_to(BandSums<2>& sums) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        ptx::mma<T>(sums[f][j], rows[f], {weights[j / 2][j % 2 * 2], weights[j / 2][j % 2 * 2 + 1]});
    }
  }
};

template <typename Tile, typename T>
__global__ void __launch_bounds__(Tile::kThreads, 256 / Tile::kThreads)
    wide_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Rows features,
                const __grid_constant__ PackedWeights weights, const __grid_constant__ Output<T> out) {
  constexpr int kStages = Tile::kStages, kSteps = 2 * Tile::kSlabs;
  extern __shared__ __align__(128) char wide_memory[];
  auto* const stages = reinterpret_cast<typename Tile::Stage*>(wide_memory);
  begin_kernel();
  const int tile = blockIdx.x % weights.tiles, first_band = blockIdx.x / weights.tiles * Tile::kBands;
  StageLoader<Tile> loader(plan, features, weights, first_band, tile);
  const int band = loader.band(), first_line = threadIdx.x / kWarpSize % Tile::kWarps * 64;

  uint32_t queue = 0;  // a bit for each stage in flight, oldest lowest: whether this band has its tap
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) queue |= loader.copy_next(stages[stage]) << stage;
  ptx::wait_for_copies<kStages - 1>();
  __syncthreads();

  BandSums<2> sums = {};
  StepOperands operands[2];
  operands[0].load<Tile>(stages[0], band, first_line, 0);
#pragma unroll 1
  for (int done = 0, stage = 0; done < loader.stages; ++done) {
    const bool has_tap = queue & 1;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int spent = stage;
      if (step == kSteps - 1) {
        ptx::wait_for_copies<kStages - 2>();
        __syncthreads();
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
      operands[(step + 1) % 2].template load<Tile>(stages[stage], band, first_line, (step + 1) % kSteps);
      if (step == kSteps - 1) queue = queue >> 1 | loader.copy_next(stages[spent]) << (kStages - 1);
      if (has_tap) operands[step % 2].template add_to<T>(sums);
    }
  }
  store_band<MmaLanes>(sums, plan.outputs() + (first_band + band) * kBand, tile * Tile::kWidth + first_line, out, {});
}

}  // namespace detail

// It takes one group of taps.
template <typename Tile, typename T>
void forward_wide(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plans& plans) {
  const Packing<T> weights(on, problem, Tile::kWidth, round_up(features.granules, Tile::kDepth), SlabLayout::lines);
  const Grid grid{int64_t{ceil_div(problem.table.rows, Tile::kBands * kBand)} * weights.tiles, Tile::kThreads,
                  Tile::kStages * sizeof(typename Tile::Stage)};
  launch<detail::wide_kernel<Tile, T>>(on, grid, Plan(problem.table, plans.entries, 1, 0), features,
                                       static_cast<const PackedWeights&>(weights), Output<T>(problem, weights));
}

}  // namespace geomops::conv
