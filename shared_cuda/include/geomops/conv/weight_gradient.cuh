// The weight gradient's kernel. A block owns one tap, one region of positions and one tile of inputs by outputs. It
// adds up the outer products of the tap's pairs, as outer_block.cuh, outer_halves.cuh or outer_floats.cuh describes,
// and leaves its sums in the region's partial.
#pragma once

#include "geomops/conv/operands.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/conv/partials.cuh"

namespace geomops::conv {
namespace detail {

template <typename Block, typename Source>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocks)
    weight_gradient_kernel(Table table, bool swapped, Source features, Source grad, Regions regions,
                           Partials<float> partials) {
  constexpr int kChannels = kPerGranule<typename Block::Operand>;
  extern __shared__ __align__(1024) char gradient_memory[];
  begin_kernel();
  const int across = ceil_div(partials.pitch, Block::kOutputs),
            tiles = across * ceil_div(partials.inputs, Block::kInputs);
  const int2 turn = regions.turn(blockIdx.x / tiles, table.taps);
  const int region = turn.x, tap = turn.y, tile = blockIdx.x % tiles;
  const int first_input = tile / across * Block::kInputs, first_output = tile % across * Block::kOutputs;
  const auto store = [&](int input, int output, float even, float odd) {
    float* const sums = partials.of(region, tap) + int64_t{first_input} * partials.pitch + first_output;
    if (input < partials.inputs - first_input && output < partials.pitch - first_output)
      __stcs(reinterpret_cast<float2*>(sums + int64_t{input} * partials.pitch + output), {even, odd});
  };
  reinterpret_cast<Block*>(gradient_memory)
      ->run({table, tap, regions.begin(region), regions.begin(region + 1), swapped},
            features.from(first_input / kChannels), grad.from(first_output / kChannels), store);
}

}  // namespace detail

// Regions are short enough to give every multiprocessor a few rounds of blocks and to stay in the L2 cache, and long
// enough that their partials cost little beside their rows, and take a bounded amount of memory.
template <typename T>
Regions choose_regions(const Cuda& on, const WeightGradient<T>& problem, int64_t tiles, int blocks_at_once) {
  constexpr int64_t kShortest = 512, kPartialBytes = 512 << 20;
  constexpr double kBytesPerPosition = 8192;  // of partials, that the chip moves while a large block takes a position
  const Weights& shape = problem.out;
  const int64_t rows = problem.table.rows, bytes = int64_t{shape.taps} * shape.inputs * shape.outputs * sizeof(Wide<T>);
  const int64_t blocks = (tiles > 1 || blocks_at_once == 1 ? 3 : 2) * chip(on).multiprocessors * blocks_at_once;
  const int64_t fills_chip = ceil_div(rows, std::max<int64_t>(blocks / (tiles * shape.taps), 1));
  // Large blocks are quick. So a small table is done soonest when its fullest block takes as long as all the partials.
  const int64_t balanced = blocks_at_once <= 2 ? std::sqrt(bytes / kBytesPerPosition * rows) : 0;
  // Many blocks at once are in many regions, which share the cache.
  const int64_t fits_cache =
      std::max(std::min(6144, 28672 / blocks_at_once), std::min({shape.inputs, shape.outputs, 512}) * 64);
  const int64_t affordable = std::max<int64_t>(kPartialBytes / bytes, 1);
  const int64_t length =
      std::max(std::clamp(std::max(fills_chip, balanced), kShortest, fits_cache), ceil_div(rows, affordable));
  const bool in_order = fills_chip >= fits_cache && affordable > 8;
  // Regions that all start together are made equal.
  const int64_t count = std::max<int64_t>((rows + length / 2) / length, 1);
  return {problem.table.rows, static_cast<int>(in_order ? length : std::max<int64_t>(ceil_div(rows, count), 1)),
          in_order};
}

// A result whose inputs are adjacent in memory is worked out transposed, with the two rows of each pair swapped.
template <typename Block, typename T>
void weight_gradient_with(const Cuda& on, WeightGradient<T> problem) {
  using Source = StagedRows<T, typename Block::Operand>;
  const AlignedRows features(on, problem.features, problem.input_rows, problem.out.inputs);
  const AlignedRows grad(on, problem.grad, problem.table.rows, problem.out.outputs);
  Source left = Source::of(features), right = Source::of(grad);
  const bool swapped = problem.out.is_transposed();
  if (swapped) std::swap(left, right), problem.out = problem.out.transposed();
  const int64_t tiles =
      int64_t{ceil_div(problem.out.inputs, Block::kInputs)} * ceil_div(problem.out.outputs, Block::kOutputs);
  const Regions regions = choose_regions(on, problem, tiles, Block::kBlocks);
  const Grid grid{regions.count * tiles * problem.table.taps, Block::kThreads, sizeof(Block)};
  sum_over_regions(on, problem, regions, [&](const Partials<float>& partials) {
    launch<detail::weight_gradient_kernel<Block, Source>>(on, grid, problem.table, swapped, left, right, regions,
                                                          partials);
  });
}

}  // namespace geomops::conv
