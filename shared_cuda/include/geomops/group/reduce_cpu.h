// A segmented reduction on the CPU: a thread walks a tile, once for each cache line of its rows. See reduce.h.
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
  const auto for_walkers = [=](const auto& body) {
    for_columns(width, [&](auto part) { body(detail::Walker<Reducer, decltype(part)>{reducer, segments, part}); });
  };

  for_items(on, Ranges(on, count, int64_t{length} * columns), [=](int64_t tile) {
    const Slot* const slots = segments.slots + tile * length;
    const int size = static_cast<int>(std::min<int64_t>(length, segments.slot_count - tile * length));
    const bool continued = tile > 0 && slots[-1].group == slots[0].group;
    const bool goes_on = tile < count - 1 && slots[size].group == slots[size - 1].group;
    for_walkers([&](const auto& walker) {
      const auto keep_head = [&](const auto& states) { walker.columns.store(tiles.heads, tile, states); };
      const auto tail = walker.template walk<1>(slots, size, continued, keep_head);
      if (tail.continued) return;
      goes_on ? walker.columns.store(tiles.tails, tile, tail.states) : walker.finish(tail.group, tail.states);
    });
  });

  for_items(on, Ranges(on, count, columns), [=](int64_t tile) {
    const auto cut = tiles.cut_after(tile, segments);
    if (cut.last == tile) return;
    for_walkers([&](const auto& walker) {
      auto states = walker.columns.load(tiles.tails, tile);
      tiles.merge_heads(walker, tile + 1, cut.last + 1, states);
      walker.finish(cut.group, states);
    });
  });

  for_items(on, Ranges(on, segments.groups), [=](int64_t group) {
    if (segments.size(group) == 0) for_walkers([&](const auto& walker) { walker.finish(group, walker.identity()); });
  });
}

}  // namespace geomops
