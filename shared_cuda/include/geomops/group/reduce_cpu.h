// A segmented reduction on the CPU. A thread walks a tile, once for each part of its rows, and leaves its last
// group as a tail whether or not that goes on. See reduce.h.
#pragma once

#include <algorithm>

#include "geomops/core/tensor.h"
#include "geomops/core/threads.h"
#include "geomops/group/walk.h"

namespace geomops {

template <typename T, typename Reducer>
void reduce_segments(const Cpu& on, const Segments& segments, const RowWidth<T>& width, const Reducer& reducer) {
  using State = typename Reducer::State;
  using Tiles = detail::Tiles<State>;
  const int columns = width.columns;
  const int length = static_cast<int>(std::clamp<int64_t>(Tiles::least_length(columns), 256, 1 << 20));
  const int count = ceil_div(segments.slot_count, length);
  const Scratch<State> pieces(on, int64_t{2} * count * columns);
  const Tiles tiles{length, count, {pieces.data(), columns}, {pieces.data() + int64_t{count} * columns, columns}};

  for_items(on, Ranges(on, count, int64_t{length} * columns), [=](int64_t tile) {
    const Slot* const slots = segments.slots + tile * length;
    const int size = static_cast<int>(std::min<int64_t>(length, segments.slot_count - tile * length));
    const bool continued = tile > 0 && slots[-1].group == slots[0].group;
    for (int i = 0; i < size; ++i) reducer.fetch(slots[i].row, PrefetchColumns{columns});
    for_columns(width, [&](auto part) {
      const detail::Walker<Reducer, decltype(part)> walker{reducer, segments, part};
      const auto keep_head = [&](const auto& states) { part.store(tiles.heads, tile, states); };
      const auto tail = walker.template walk<1>(slots, size, continued, keep_head);
      if (!tail.continued) part.store(tiles.tails, tile, tail.states);
    });
  });

  // The rest is a small part of the work, so it takes a column at a time, which keeps the code small.
  const auto for_walkers = [=](const auto& body) {
    for (int column = 0; column < columns; ++column) {
      body(detail::Walker<Reducer, SpacedColumns<1>>{reducer, segments, {column, 1, columns}});
    }
  };
  for_items(on, Ranges(on, count, columns), [=](int64_t tile) {
    const uint32_t group = segments.slots[std::min<int64_t>((tile + 1) * length, segments.slot_count) - 1].group;
    if (!segments.has(group) || segments.starts[group] < tile * length) return;
    const int last = (segments.starts[group + 1] - 1) / length;
    for_walkers([&](const auto& walker) {
      auto states = walker.columns.load(tiles.tails, tile);
      tiles.merge_heads(walker, tile + 1, last + 1, states);
      walker.finish(group, states);
    });
  });
  for_items(on, Ranges(on, segments.groups), [=](int64_t group) {
    if (segments.size(group) == 0) for_walkers([&](const auto& walker) { walker.finish(group, walker.identity()); });
  });
}

// A bound on the groups' sizes gains the CPU nothing.
template <typename T, typename Reducer>
void reduce_bounded_segments(const Cpu& on, const Segments& segments, int, const RowWidth<T>& width,
                             const Reducer& reducer) {
  reduce_segments(on, segments, width, reducer);
}

}  // namespace geomops
