// The weight gradient's kernel, for any engine of outer_product.cuh. A block owns one tap, one region of positions and
// one tile of inputs by outputs. It streams the tap's pairs, copies both rows of each through a ring of stages in
// shared memory, and leaves its sums in the region's partial.
#pragma once

#include "geomops/conv/outer_hopper.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/conv/partials.cuh"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::conv {
namespace detail {

template <typename Engine, int kStages>
struct GradientBlock {
  using Stage = typename Engine::Stage;
  using Pairs = PairStream<Engine::kThreads, Stage::kPairs>;

  Stage stages[kStages];
  typename Pairs::Shared pairs;
};

// Eight lanes copy a pair's line, a panel at a time. Channels past the end are skipped: their sums are never stored.
template <int kThreads, typename Stage, typename Pairs, typename Source>
__device__ void copy_pairs(Stage& stage, const Pairs& pairs, int count, const Source& features, const Source& grad) {
  constexpr int kAtOnce = kThreads / Stage::kPanelWidth,
                kFromFeatures = Stage::kInputs / kPerGranule<typename Stage::T>;
  static_assert(Stage::kPairs % kAtOnce == 0);
  const int column = threadIdx.x % Stage::kPanelWidth, first = threadIdx.x / Stage::kPanelWidth;
  const auto rows = make_pack<Stage::kPairs / kAtOnce>([&](int i) { return pairs[first + i * kAtOnce]; });
#pragma unroll
  for (int start = 0; start < Stage::kPanels * Stage::kPanelWidth; start += Stage::kPanelWidth) {
    const bool is_feature =
        start + Stage::kPanelWidth <= kFromFeatures || (start < kFromFeatures && start + column < kFromFeatures);
    const Source source = is_feature ? features.from(start + column) : grad.from(start + column - kFromFeatures);
    if (source.granules <= 0) continue;
#pragma unroll
    for (int i = 0; i < Stage::kPairs / kAtOnce; ++i) {
      // The swizzle repeats every eight pairs.
      Granule* const target =
          &stage.granule(first + i * kAtOnce % 8, column) + i * kAtOnce / 8 * 8 * Stage::kPanelWidth;
      source.copy(target + start * Stage::kPairs, is_feature ? rows[i].x : rows[i].y, i * kAtOnce < count - first);
    }
  }
}

template <typename Engine, int kStages, int kBlocks, typename Source>
__global__ void __launch_bounds__(Engine::kThreads, kBlocks)
    weight_gradient_kernel(Table table, bool swapped, Source features, Source grad, Regions regions,
                           Partials<float> partials) {
  using Block = GradientBlock<Engine, kStages>;
  using Stage = typename Block::Stage;
  constexpr int kAhead = kStages - Engine::kStagesInUse;
  extern __shared__ __align__(1024) char gradient_memory[];
  Block& shared = *reinterpret_cast<Block*>(gradient_memory);
  begin_kernel();
  const int across = ceil_div(partials.pitch, Stage::kOutputs),
            tiles = across * ceil_div(partials.inputs, Stage::kInputs);
  const auto [region, tap] = regions.turn(blockIdx.x / tiles, table.taps);
  const int tile = blockIdx.x % tiles;
  const int first_input = tile / across * Stage::kInputs, first_output = tile % across * Stage::kOutputs;
  features = features.from(first_input / kPerGranule<typename Stage::T>);
  grad = grad.from(first_output / kPerGranule<typename Stage::T>);

  typename Block::Pairs pairs(shared.pairs, table, tap, swapped, regions.begin(region), regions.begin(region + 1));
  Engine engine;
  int copied = 0;
#pragma unroll 1
  for (int step = -kAhead, stage = kStages - kAhead, spare = 0; step < copied; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies<kAhead - 1>();
      engine.retire();
      __syncthreads();
    }
    if (Engine::kStagesInUse > 1 && step >= 0) engine.add(shared.stages[stage]);
    if (const int count = pairs.take()) {
      copy_pairs<Engine::kThreads>(shared.stages[spare], pairs, count, features, grad);
      ++copied;
    }
    ptx::commit_copies();
    if (Engine::kStagesInUse == 1 && step >= 0) engine.add(shared.stages[stage]);
    stage = stage + 1 == kStages ? 0 : stage + 1, spare = spare + 1 == kStages ? 0 : spare + 1;
  }
  float* const sums = partials.of(region, tap) + int64_t{first_input} * partials.pitch + first_output;
  const int inputs = partials.inputs - first_input, outputs = partials.pitch - first_output;
  engine.finish([&](int input, int output, float even, float odd) {
    if (input < inputs && output < outputs)
      __stcs(reinterpret_cast<float2*>(sums + int64_t{input} * partials.pitch + output), {even, odd});
  });
}

}  // namespace detail

// Regions are short enough to give every multiprocessor a few rounds of blocks and to stay in the L2 cache, and long
// enough that their partials cost little beside their rows, and take a bounded amount of memory.
template <typename T>
Regions choose_regions(const Cuda& on, const WeightGradient<T>& problem, int64_t tiles, int blocks_at_once) {
  constexpr int64_t kShortest = 512, kPartialBytes = 512 << 20;
  const Weights& shape = problem.out;
  const int64_t rows = problem.table.rows, blocks = (tiles > 1 ? 3 : 2) * chip(on).multiprocessors * blocks_at_once;
  const int64_t fills_chip = ceil_div(rows, ceil_div(blocks, tiles * shape.taps));
  const int64_t fits_cache = std::max(6144, std::min({shape.inputs, shape.outputs, 512}) * 64);
  const int64_t affordable = kPartialBytes / (int64_t{shape.taps} * shape.inputs * shape.outputs * sizeof(Wide<T>));
  const int64_t length =
      std::max(std::clamp(fills_chip, kShortest, fits_cache), ceil_div(rows, std::max<int64_t>(affordable, 1)));
  return {problem.table.rows, static_cast<int>(length), fills_chip >= fits_cache && affordable > 8};
}

// An engine, its stages, and how many such blocks should fit on a multiprocessor.
template <typename Engine_, int kStages_, int kBlocks_>
struct OuterTile {
  using Engine = Engine_;
  static constexpr int kStages = kStages_, kBlocks = kBlocks_;
};

// A result whose inputs are adjacent in memory is worked out transposed, with the two rows of each pair swapped.
template <typename Tile, typename T>
void weight_gradient_with(const Cuda& on, WeightGradient<T> problem) {
  using Engine = typename Tile::Engine;
  using Stage = typename Engine::Stage;
  using Source = StagedRows<T, typename Stage::T>;
  const AlignedRows features(on, problem.features, problem.input_rows, problem.out.inputs);
  const AlignedRows grad(on, problem.grad, problem.table.rows, problem.out.outputs);
  Source left = Source::of(features), right = Source::of(grad);
  const bool swapped = problem.out.is_transposed();
  if (swapped) std::swap(left, right), problem.out = problem.out.transposed();
  const int64_t tiles =
      int64_t{ceil_div(problem.out.inputs, Stage::kInputs)} * ceil_div(problem.out.outputs, Stage::kOutputs);
  const Regions regions = choose_regions(on, problem, tiles, Tile::kBlocks);
  const Grid grid{regions.count * tiles * problem.table.taps, Engine::kThreads,
                  sizeof(detail::GradientBlock<Engine, Tile::kStages>)};
  sum_over_regions(on, problem, regions, [&](const Partials<float>& partials) {
    launch<detail::weight_gradient_kernel<Engine, Tile::kStages, Tile::kBlocks, Source>>(
        on, grid, problem.table, swapped, left, right, regions, partials);
  });
}

}  // namespace geomops::conv
