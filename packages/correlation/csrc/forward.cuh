// The 1x1 cost volume. A block takes a few rows of input2, a group of vertical shifts and a chunk of horizontal
// ones, and streams the channels of both inputs through shared memory. It is input1 that has the extra rows, since
// input2 already has the extra columns. The Engine, FmaForward or MmaForward, holds the sums in registers.
#pragma once

#include "band.h"
#include "grids.cuh"

namespace geomops::correlation {

// A block covers kRows x kColumns of input2 at kGroup vertical shifts, kChannels at a time. kOwn is how many rows
// a thread or warp takes, and kBlocks how many blocks should fit on a multiprocessor.
template <typename ChunkType, int kTileRows, int kTileColumns, int kTileGroup, int kTileChannels, int kTileOwn,
          int kTileStages, int kTileBlocks>
struct ForwardTiling {
  using Chunk = ChunkType;
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kGroup = kTileGroup, kChannels = kTileChannels;
  static constexpr int kOwn = kTileOwn, kStages = kTileStages, kBlocks = kTileBlocks;
};

template <typename T, typename V>
struct ForwardPlan {
  Geometry geometry;
  Grids ys, xs;
  Divisor groups, chunks;
  GridView<const T> input1, input2;
  GridView<V> volume;
  int64_t i_stride;
};

template <typename Engine, typename T, typename V>
union ForwardMemory {
  static constexpr int kColumns = Engine::kColumns, kRows = Engine::kRows;
  using Operand = typename Engine::template Operand<T>;
  // Row r of Second meets row r + kGroup - 1 - t of First at the group's vertical shift t.
  using First = Tile<Operand, Engine::kChannels, kRows + Engine::kGroup - 1, kColumns>;
  using Second = Tile<Operand, Engine::kChannels, kRows, Engine::Chunk::template kPartners<Operand, kColumns>>;

  struct Stage {
    First first;
    Second second;
  } stages[Engine::kStages];
  // In round k, plane u * kShifts + s has vertical shift u * kRounds + k and horizontal shift s.
  Tile<V, Engine::kGroup / Engine::kRounds * Engine::Chunk::kShifts, kRows, kColumns> costs;
};

template <typename Engine, typename T, typename V>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocks)
    forward_kernel(const __grid_constant__ ForwardPlan<T, V> plan) {
  using Chunk = typename Engine::Chunk;
  using Memory = ForwardMemory<Engine, T, V>;
  Memory& memory = shared_memory<Memory>();
  const Geometry& g = plan.geometry;

  int block = blockIdx.x;
  const Chunk chunk(plan.chunks.take(block), g.x.patch, g.x.before());
  const int first_i = plan.groups.take(block) * Engine::kGroup, first_dy = first_i - g.y.before();
  const Place x = plan.xs.take(block), y = plan.ys.take(block);
  const int n = block, shifts = g.y.patch - first_i, skew = chunk.template skew<typename Memory::Operand>();
  const int top = y.first - first_dy - (Engine::kGroup - 1), left = x.first + chunk.offset - skew;

  Loader<T, typename Memory::First, Engine::kThreads, Engine::kColumns, Planes::kChannels> first(plan.input1);
  Loader<T, typename Memory::Second, Engine::kThreads, Chunk::kAlignment, Planes::kChannels> second(plan.input2);
  first.start({plan.input1.at(n, y, x, 0, top, x.first), {0, g.channels}, y.from(top), x.from(x.first)});
  second.start({plan.input2.at(n, y, x, 0, y.first, left), {0, g.channels}, y.from(y.first), x.from(left)});
  const bool overlaps = y.from(top).meets(0, Memory::First::kRows) && x.from(left).meets(0, Memory::Second::kColumns);
  Engine engine;
  const bool busy = engine.has_work(y.from(top), y.from(y.first), x.from(x.first), shifts);

  begin_kernel();
  const auto fill = [&](auto& stage) {
    first.load(stage.first), second.load(stage.second);
    first.next_planes(), second.next_planes();
  };
  pipeline<Engine::kBlocks == 1>(memory.stages, overlaps ? ceil_div(g.channels, Engine::kChannels) : 0, fill,
                                 [&](const auto& stage) {
                                   if (busy) engine.add(stage.first, stage.second, skew);
                                 });

  V* const start = plan.volume.at(n, y, x, chunk.first, 0, x.first) + first_i * plan.i_stride;
#pragma unroll
  for (int round = 0; round < Engine::kRounds; ++round) {
    if (round > 0) __syncthreads();
    engine.write(memory.costs, round, x.from(left + skew));
    __syncthreads();
    const auto locate = [&](int run, int row) -> Destination<V> {
      const int t = run * Engine::kRounds + round;
      // As many rows of input2 lack a partner as rows of the result do. Wrapping around pairs them off, so that
      // every zero has a block to write it.
      const int dy = first_dy + t, partner = y.first + row - dy;
      const bool blank = unsigned(partner) >= unsigned(y.size);
      const int target_row = !blank              ? partner
                             : abs(dy) >= y.size ? y.first + row
                                                 : partner + (dy > 0 ? y.size : -y.size);
      return {start + t * plan.i_stride + target_row * plan.volume.row_stride,
              t < shifts && y.first + row < y.size ? chunk.owned : Range{}, blank};
    };
    store<Chunk::kShifts, Engine::kThreads>(memory.costs, plan.volume, x.size - x.first, locate);
  }
}

template <typename Engine, int kMostBytes, typename T, typename V>
void launch_bands(const Cuda& on, const Product<T, V>& product) {
  const Geometry& g = product.geometry;
  const Grids ys(g.y, 1, Engine::kRows), xs(g.x, Engine::Chunk::kStep, Engine::kColumns);
  const int groups = ceil_div(g.y.patch, Engine::kGroup), chunks = Engine::Chunk::count(g.x.patch, g.x.before());
  const ForwardPlan<T, V> plan{g,
                               ys,
                               xs,
                               groups,
                               chunks,
                               {product.input1, g.channels, ys, xs},
                               {product.input2, g.channels, ys, xs},
                               {product.volume, ys, xs},
                               product.volume.i_stride};
  constexpr int kBytes = sizeof(ForwardMemory<Engine, T, V>);
  static_assert(kBytes <= kMostBytes);
  const int64_t blocks = g.batch * ys.blocks() * xs.blocks() * groups * chunks;
  launch<forward_kernel<Engine, T, V>>(on, {blocks, Engine::kThreads, kBytes}, plan);
}

}  // namespace geomops::correlation
