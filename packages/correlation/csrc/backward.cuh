// Both gradients of the 1x1 cost volume, in one launch. A block holds a few rows and channels of one gradient in
// registers. For each chunk of horizontal shifts, it streams the rows of the other input that they pair with through
// shared memory, along with the weights of those pairs. input2's gradient is input1's with the patch mirrored, and
// with each weight found at the partner's pixel. The Engine is FmaBackward or MmaBackward.
#pragma once

#include "band.h"
#include "grids.cuh"

namespace geomops::correlation {

// A block covers kRows x kColumns of kChannels. kOwn is how many channels a thread or warp takes, and kBlocks how many
// blocks should fit on a multiprocessor.
template <typename ChunkType, int kTileRows, int kTileColumns, int kTileChannels, int kTileOwn, int kTileStages,
          int kTileBlocks>
struct BackwardTiling {
  using Chunk = ChunkType;
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kChannels = kTileChannels;
  static constexpr int kOwn = kTileOwn, kStages = kTileStages, kBlocks = kTileBlocks;
};

// The views for one gradient.
template <typename T, typename V>
struct Side {
  GridView<const T> other;
  GridView<T> result;
  // Starts at the zero shift, and is addressed by the partner's offset from the result's pixel.
  GridView<const V> weights;
  int64_t next_partner_row;  // how far the weights move for each row down the other input
};

template <typename T, typename V>
struct BackwardPlan {
  Gradients<T> gradients;
  Grids ys, xs;
  Divisor groups, count;  // of channels, and of gradients
  Side<T, V> sides[2];
};

template <typename Engine, typename T, typename V>
union BackwardMemory {
  using Operand = typename Engine::template Operand<T>;
  static constexpr int kPartners = Engine::Chunk::template kPartners<Operand, Engine::kColumns>;
  using Other = Tile<Operand, Engine::kChannels, 1, kPartners>;
  // Plane s has the chunk's shift s for each row of the result. The columns are the result's or, when mirrored,
  // Other's.
  using Weights = Tile<typename Engine::template Operand<V>, Engine::Chunk::kShifts, Engine::kRows, kPartners>;

  struct Stage {
    Other other;
    Weights weights;
  } stages[Engine::kStages];
  Tile<T, Engine::kChannels, Engine::kRows, Engine::kColumns> result;
};

// A block's steps: each row of the other input in turn, for one chunk after another.
struct Step {
  int chunk, row;

  __device__ void advance(const Range& rows) {
    if (++row == rows.end) row = rows.begin, ++chunk;
  }
};

// Replaces what is not finite in a block's result by what the formula gives.
template <typename Result, typename T, typename V>
__device__ __noinline__ void settle(Result& result, const BackwardPlan<T, V>& plan, int which, int n, int first_channel,
                                    Place y, Place x) {
  const PlainGradient<T>& plain = plan.gradients.of[which];
  for (int item = threadIdx.x; item < Result::kPlanes * Result::kRows * Result::kColumns; item += blockDim.x) {
    Digits<int> digits{item};
    const int column = digits.take(Result::kColumns), row = digits.take(Result::kRows), plane = digits.rest;
    if (first_channel + plane >= plain.geometry.channels || y.first + row >= y.size || x.first + column >= x.size)
      continue;
    T& value = *result.at(plane, row, column);
    if (isfinite(widen(value))) continue;
    value = plain.at(n, first_channel + plane, y.phase + (y.first + row) * plan.ys.period.value,
                     x.phase + (x.first + column) * plan.xs.period.value);
  }
  __syncthreads();
}

template <typename Engine, typename T, typename V>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocks)
    backward_kernel(const __grid_constant__ BackwardPlan<T, V> plan) {
  using Chunk = typename Engine::Chunk;
  using Memory = BackwardMemory<Engine, T, V>;
  Memory& memory = shared_memory<Memory>();
  const Geometry& g = plan.gradients.of[0].geometry;

  int block = blockIdx.x;
  const int first_channel = plan.groups.take(block) * Engine::kChannels, which = plan.count.take(block);
  const Place x = plan.xs.take(block), y = plan.ys.take(block);
  const int n = block, channels = g.channels - first_channel, columns = x.size - x.first;
  const int rows = min(Engine::kRows, y.size - y.first);
  const Side<T, V>& side = plan.sides[which];
  const bool mirrored = plan.gradients.of[which].mirrored;
  if (rows <= 0 || columns <= 0) return;

  // Only the rows and chunks that reach into the image take a step.
  const int above = g.y.before(mirrored), before = g.x.before(mirrored), left = x.first - Chunk::lead(before);
  const Range other_rows{max(0, y.first - above), min(y.size, y.first + rows + g.y.patch - 1 - above)};
  const Range chunks{max(0, -left - Engine::kColumns) / Chunk::kReach,
                     min(Chunk::count(g.x.patch, before), ceil_div(x.size - left, Chunk::kReach))};
  // The result's rows whose patch holds a row of the other input.
  const auto paired = [&](int other_row) {
    const int last = other_row - y.first + above;
    return Range{last - g.y.patch + 1, min(rows, last + 1)};
  };

  Loader<T, typename Memory::Other, Engine::kThreads, Chunk::kAlignment, Planes::kChannels> other(side.other);
  Loader<V, typename Memory::Weights, Engine::kThreads, Chunk::kAlignment, Planes::kShifts> weights(side.weights);
  Step filling{chunks.begin, other_rows.begin}, adding = filling;
  const auto fill = [&](typename Memory::Stage& stage) {
    if (filling.row == other_rows.begin) {
      const Chunk chunk(filling.chunk, g.x.patch, before);
      const int column = x.first + chunk.offset - chunk.template skew<typename Memory::Operand>();
      other.start({side.other.at(n, y, x, first_channel, filling.row, column), {0, channels}, {0, 1}, x.from(column)});
      const V* first = side.weights.at(n, y, x, chunk.first - before, y.first, mirrored ? column : x.first);
      const Range weighted = mirrored ? x.from(column) : Range{0, min(Engine::kColumns, columns)};
      weights.start({first + filling.row * side.next_partner_row, chunk.owned, paired(filling.row), weighted});
    }
    other.load(stage.other), weights.load(stage.weights);
    other.slide(side.other.row_stride);
    weights.slide(side.next_partner_row, {1, paired(filling.row).end < rows});
    filling.advance(other_rows);
  };

  Engine engine(mirrored);
  const bool busy = engine.has_work(channels, columns);
  begin_kernel();
  pipeline(memory.stages, (other_rows.end - other_rows.begin) * (chunks.end - chunks.begin), fill,
           [&](const auto& stage) {
             const int skew = Chunk(adding.chunk, g.x.patch, before).template skew<typename Memory::Operand>();
             if (busy) engine.add(stage.other, stage.weights, skew);
             adding.advance(other_rows);
           });

  if (__syncthreads_or(!engine.write(memory.result))) settle(memory.result, plan, which, n, first_channel, y, x);
  constexpr int kRun = 8;
  T* const start = side.result.at(n, y, x, first_channel, y.first, x.first);
  store<kRun, Engine::kThreads>(memory.result, side.result, columns, [&](int run, int row) -> Destination<T> {
    return {start + run * kRun * side.result.plane_stride + row * side.result.row_stride,
            {0, row < rows ? channels - run * kRun : 0},
            false};
  });
}

template <typename T, typename V>
Side<T, V> make_side(const PlainGradient<T>& plain, Volume<const V> volume, const Grids& ys, const Grids& xs) {
  const Geometry& g = plain.geometry;
  Side<T, V> side{{plain.other, g.channels, ys, xs}, {plain.result, g.channels, ys, xs}, {volume, ys, xs}};
  GridView<const V>& weights = side.weights;
  weights.data += g.y.before() * volume.i_stride + g.x.before() * volume.j_stride;
  // Result row r and partner row q meet at vertical shift q - r in row r or, mirrored, at r - q in row q.
  if (plain.mirrored) {
    side.next_partner_row = weights.row_stride - volume.i_stride;
    weights.row_stride = volume.i_stride, weights.plane_stride = -volume.j_stride;
  } else {
    side.next_partner_row = volume.i_stride;
    weights.row_stride -= volume.i_stride;
  }
  return side;
}

template <typename Engine, int kMostBytes, typename T, typename V>
void launch_bands(const Cuda& on, const ProductGradients<T, V>& product) {
  const Gradients<T>& gradients = product.gradients;
  const Geometry& g = gradients.of[0].geometry;
  const Grids ys(g.y, 1, Engine::kRows), xs(g.x, Engine::Chunk::kStep, Engine::kColumns);
  BackwardPlan<T, V> plan{gradients, ys, xs, ceil_div(g.channels, Engine::kChannels), gradients.count};
  for (int k = 0; k < gradients.count; ++k) plan.sides[k] = make_side(gradients.of[k], product.weights, ys, xs);
  constexpr int kBytes = sizeof(BackwardMemory<Engine, T, V>);
  static_assert(kBytes <= kMostBytes);
  const int64_t blocks = g.batch * ys.blocks() * xs.blocks() * plan.groups.value * gradients.count;
  launch<backward_kernel<Engine, T, V>>(on, {blocks, Engine::kThreads, kBytes}, plan);
}

}  // namespace geomops::correlation
