// A segmented reduction on CUDA, in two kernels. See reduce.h, and Teams in columns.h.
#pragma once

#include <algorithm>

#include "geomops/core/launch.cuh"
#include "geomops/core/tensor.h"
#include "geomops/group/walk.h"

namespace geomops {
namespace detail {

constexpr int kRowsInFlight = 4;
constexpr int kMaxTileLength = 2048;
constexpr int kLongChain = 16;  // a group in more tiles than this is joined by a whole block
constexpr uint32_t kNoGroup = 0xffffffff;

// A block takes a tile, and each of its teams an equal stretch of it. A team streams through its stretch with
// several rows in flight whatever the groups' sizes. A group that runs past a stretch is completed by the team
// that began it, from the heads that the later teams leave in shared memory.
template <typename Columns, typename Reducer>
__global__ void __launch_bounds__(Teams::kThreads)
    reduce_tiles_kernel(const __grid_constant__ Reducer reducer, const __grid_constant__ Segments segments, Teams teams,
                        Tiles<typename Reducer::State> tiles, int stretch) {
  using Walker = Walker<Reducer, Columns>;
  __shared__ typename Walker::States heads[Teams::kThreads];
  extern __shared__ uint4 tile_memory[];
  Slot* const slots = reinterpret_cast<Slot*>(tile_memory + 1);  // with one more slot on either side
  const int team = threadIdx.y, thread = team * teams.lanes + threadIdx.x, tile = teams.tile();
  begin_kernel();
  if (segments.slot_count == 0) return;

  // Dropped rows and padding all read row 0, which stays in the cache.
  for (int i = thread - 1; i <= tiles.length; i += teams.lanes * teams.count) {
    const int at = tile * tiles.length + i;
    const Slot slot = at >= 0 && at < segments.slot_count ? segments.slots[at] : Slot{kNoGroup, 0};
    slots[i] = segments.has(slot.group) ? slot : Slot{kNoGroup, 0};
  }
  __syncthreads();

  const Walker walker{reducer, segments, teams.mine<Columns>()};
  const bool active = walker.columns.first < teams.columns;
  const Slot* const mine = slots + team * stretch;
  const bool continued = mine[-1].group == mine[0].group;
  typename Walker::Tail tail;
  if (active) {
    tail = walker.template walk<kRowsInFlight>(mine, stretch, continued,
                                               [&](const auto& states) { heads[thread] = states; });
  }
  __syncthreads();
  if (!active) return;

  const auto merge_heads = [&](typename Walker::States states, uint32_t group, int first_team) {
    for (int later = first_team; later < teams.count && slots[later * stretch].group == group; ++later) {
      Walker::merge(states, heads[later * teams.lanes + threadIdx.x]);
    }
    return states;
  };
  if (!tail.continued && tail.group != kNoGroup) {
    const auto states = merge_heads(tail.states, tail.group, team + 1);
    if (slots[tiles.length].group == tail.group) {
      walker.columns.store(tiles.tails, tile, states);
    } else {
      walker.finish(tail.group, states);
    }
  }
  if (team == 0 && continued && mine[0].group != kNoGroup) {
    walker.columns.store(tiles.heads, tile, merge_heads(heads[thread], mine[0].group, 1));
  }
}

// A thread looks at one group. Most blocks find none empty and leave at once.
template <typename Walker>
__device__ void write_empty_groups(const Walker& walker, const Teams& teams, int block) {
  const int threads = teams.lanes * teams.count, begin = block * threads;
  const int end = min(begin + threads, walker.segments.groups);
  const int mine = begin + threadIdx.y * teams.lanes + threadIdx.x;
  if (!__syncthreads_or(mine < end && walker.segments.size(mine) == 0)) return;
  if (walker.columns.first >= teams.columns) return;
  for (int group = begin + threadIdx.y; group < end; group += teams.count) {
    if (walker.segments.size(group) == 0) walker.finish(group, Walker::identity());
  }
}

// A group that begins in a tile and goes on, and the last tile that it reaches. Without one, `last` is the tile.
struct Cut {
  uint32_t group;
  int last;
};

template <typename State>
__device__ Cut cut_after(int tile, const Tiles<State>& tiles, const Segments& segments) {
  if (tile >= tiles.count - 1) return {0, tile};
  const int begin = tile * tiles.length, end = begin + tiles.length;
  const uint32_t group = segments.slots[end].group;
  if (!segments.has(group)) return {0, tile};
  const int group_begin = segments.starts[group], group_end = segments.starts[group + 1];
  return {group, group_begin >= begin && group_begin < end ? (group_end - 1) / tiles.length : tile};
}

// A team joins the group that is cut after one tile. Long chains are then taken in turn by the whole block.
template <typename Walker>
__device__ void join_cut_groups(const Walker& walker, const Teams& teams, const Tiles<typename Walker::State>& tiles,
                                int block) {
  __shared__ int last_tiles[Teams::kThreads];
  __shared__ typename Walker::States parts[Teams::kThreads];
  const int team = threadIdx.y, first_tile = block * teams.count, tile = first_tile + team;
  const bool active = walker.columns.first < teams.columns;
  const Cut cut = cut_after(tile, tiles, walker.segments);
  const bool is_long = cut.last - tile > kLongChain;
  if (threadIdx.x == 0) last_tiles[team] = cut.last;
  begin_kernel();

  if (active && cut.last > tile && !is_long) {
    auto states = walker.columns.load(tiles.tails, tile);
    tiles.merge_heads(walker, tile + 1, cut.last + 1, states);
    walker.finish(cut.group, states);
  }
  if (!__syncthreads_or(is_long)) return;

  for (int owner = 0; owner < teams.count; ++owner) {
    const int begin = first_tile + owner + 1, end = last_tiles[owner] + 1;
    if (end - begin <= kLongChain) continue;
    const int share = max(kLongChain / 2, ceil_div(end - begin, teams.count));
    auto states = Walker::identity();
    if (active) tiles.merge_heads(walker, begin + team * share, min(end, begin + (team + 1) * share), states);
    parts[team * teams.lanes + threadIdx.x] = states;
    __syncthreads();
    if (active && team == owner) {
      states = walker.columns.load(tiles.tails, tile);
      for (int part = 0; part * share < end - begin; ++part) {
        Walker::merge(states, parts[part * teams.lanes + threadIdx.x]);
      }
      walker.finish(cut.group, states);
    }
    __syncthreads();
  }
}

// Starts only after reduce_tiles_kernel has, so it may read the segments and write empty groups while that kernel
// drains. It waits just before it reads the pieces; at least one block does, which keeps the stream in order.
template <typename Columns, typename Reducer>
__global__ void __launch_bounds__(Teams::kThreads)
    join_tiles_kernel(const __grid_constant__ Reducer reducer, const __grid_constant__ Segments segments, Teams teams,
                      Tiles<typename Reducer::State> tiles, int empty_blocks) {
  const Walker<Reducer, Columns> walker{reducer, segments, teams.mine<Columns>()};
  if (teams.tile() < empty_blocks) {
    write_empty_groups(walker, teams, teams.tile());
  } else {
    join_cut_groups(walker, teams, tiles, teams.tile() - empty_blocks);
  }
}

// Slots for each team: 24, or fewer if that would leave the chip short of blocks.
template <typename State>
int choose_stretch(int slots, const Teams& teams) {
  constexpr int64_t kEnoughBlocks = 1024;
  const int64_t to_fill_chip = int64_t{slots} * teams.chunks / (teams.count * kEnoughBlocks);
  const int64_t wanted = std::max(std::clamp<int64_t>(to_fill_chip, kRowsInFlight, 24),
                                  Tiles<State>::least_length(teams.columns) / teams.count);
  return std::min<int64_t>(wanted, kMaxTileLength / teams.count) / kRowsInFlight * kRowsInFlight;
}

template <typename Columns, typename Reducer>
void reduce_segments_with(const Cuda& on, const Segments& segments, int columns, const Reducer& reducer) {
  using State = typename Reducer::State;
  const Teams teams(columns, Columns::kCount);
  const int stretch = choose_stretch<State>(segments.slot_count, teams), length = stretch * teams.count;
  const int count = std::max(1, ceil_div(segments.slot_count, length));
  const Scratch<State> pieces(on, int64_t{2} * count * columns);
  const Tiles<State> tiles{
      length, count, {pieces.data(), columns}, {pieces.data() + int64_t{count} * columns, columns}};

  const Grid walk{int64_t{count} * teams.chunks, teams.block(), (length + 4) * int{sizeof(Slot)}};
  launch<reduce_tiles_kernel<Columns, Reducer>>(on, walk, reducer, segments, teams, tiles, stretch);
  const int empty_blocks = ceil_div(segments.groups, teams.lanes * teams.count);
  const Grid join{int64_t{empty_blocks + ceil_div(count, teams.count)} * teams.chunks, teams.block()};
  launch<join_tiles_kernel<Columns, Reducer>>(on, join, reducer, segments, teams, tiles, empty_blocks);
}

}  // namespace detail

template <typename T, typename Reducer>
void reduce_segments(const Cuda& on, const Segments& segments, const RowWidth<T>& width, const Reducer& reducer) {
  if (width.columns == 0 || segments.groups == 0) return;
  dispatch_columns(width, [&](auto type) {
    detail::reduce_segments_with<typename decltype(type)::type>(on, segments, width.columns, reducer);
  });
}

}  // namespace geomops
