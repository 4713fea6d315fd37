// The inner loops of a segmented reduction, shared by the CPU and CUDA. See reduce.h.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/group/segments.h"

namespace geomops::detail {

// One thread's part in a reduction: some columns of whichever rows it is given.
template <typename Reducer, typename Columns>
struct Walker {
  static constexpr int kCount = Columns::kCount;
  using State = typename Reducer::State;
  using States = Pack<State, kCount>;

  // The last group of a stretch of slots. It is `continued` if it began before the stretch.
  struct Tail {
    States states;
    uint32_t group;
    bool continued;
  };

  const Reducer& reducer;
  const Segments& segments;
  Columns columns;

  GEOMOPS_HD static States identity() {
    States states;
    clear(states);
    return states;
  }

  GEOMOPS_HD static void clear(States& states) {
    GEOMOPS_UNROLL
    for (int i = 0; i < kCount; ++i) Reducer::clear(states[i]);
  }

  GEOMOPS_HD static void merge(States& states, const States& later) {
    GEOMOPS_UNROLL
    for (int i = 0; i < kCount; ++i) Reducer::merge(states[i], later[i]);
  }

  GEOMOPS_HD void finish(uint32_t group, const States& states) const {
    if (segments.has(group)) reducer.finish(group, segments.size(group), columns, states);
  }

  // Walks `count` slots, a positive multiple of kBatch, and finishes the groups that begin and end among them.
  // If the first group is `continued` from before, its piece goes to keep_head(states) instead.
  template <int kBatch, typename KeepHead>
  GEOMOPS_HD Tail walk(const Slot* slots, int count, bool continued, const KeepHead& keep_head) const {
    States states = identity();
    uint32_t group = slots[0].group;
    int group_begin = 0;
    for (int first = 0; first < count; first += kBatch) {
      const auto batch = make_pack<kBatch>([&](int i) { return slots[first + i]; });
      const auto fetched = make_pack<kBatch>([&](int i) { return reducer.fetch(batch[i].row, columns); });
      GEOMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (batch[i].group != group) {
          if (continued) {
            keep_head(states);
          } else if (segments.has(group)) {
            reducer.finish(group, first + i - group_begin, columns, states);
          }
          clear(states);
          group = batch[i].group;
          group_begin = first + i;
          continued = false;
        }
        GEOMOPS_UNROLL
        for (int j = 0; j < kCount; ++j) Reducer::merge(states[j], reducer.lift(fetched[i], j, batch[i].row));
      }
    }
    if (continued) keep_head(states);
    return {states, group, continued};
  }
};

// The tiles of a reduction, and the pieces of the groups that their edges cut. A tile leaves two at most: a head,
// of a group that began in an earlier tile, and a tail, of one that begins in it and goes on.
template <typename State>
struct Tiles {
  int length, count;
  Matrix<State> heads, tails;

  // The least length at which the pieces take no more room than the slots, however wide the rows are.
  static int64_t least_length(int columns) { return int64_t{columns} * 2 * sizeof(State) / sizeof(Slot); }

  // Merges the heads of the tiles from `begin` up to `end` into `states`.
  template <typename Walker>
  GEOMOPS_HD void merge_heads(const Walker& walker, int begin, int end, typename Walker::States& states) const {
    for (int tile = begin; tile < end; ++tile) Walker::merge(states, walker.columns.load(heads, tile));
  }
};

}  // namespace geomops::detail
