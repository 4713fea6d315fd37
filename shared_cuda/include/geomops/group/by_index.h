// Grouping when every row already knows its group's number. Nothing waits for the device.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"
#include "geomops/group/sort.h"

namespace geomops {

// The first position in [0, count) where `reached` holds, or `count`. Once it holds, it holds to the end.
template <typename Reached>
GEOMOPS_HD int first_where(int count, const Reached& reached) {
  int low = 0, high = count;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (reached(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

namespace detail {

// Groups are taken in blocks. The first items each search for one block's first slot, which starts the groups up to
// its own. The other items scan the slots, where each change of group starts the next groups of the same block. So
// the work is one pass over the slots, and stays spread out however many groups are empty.
struct FindStarts {
  static constexpr int kBlock = 32, kSlotsPerItem = 4;
  const Slot* slots;
  int count, groups;
  int* starts;

  GEOMOPS_HD int blocks() const { return groups / kBlock + 1; }
  int64_t items() const { return blocks() + ceil_div(count, kSlotsPerItem); }

  GEOMOPS_HD void operator()(int64_t item) const {
    if (item < blocks()) {
      const int first = static_cast<int>(item) * kBlock;
      const int at = first_where(count, [&](int slot) { return group_at(slot) >= first; });
      return fill(first, std::min(group_at(at), first + kBlock - 1), at);
    }
    const int at = static_cast<int>(item - blocks()) * kSlotsPerItem;
    const auto seen = make_pack<kSlotsPerItem + 1>([&](int i) { return group_at(at + i); });
    GEOMOPS_UNROLL
    for (int i = 0; i < kSlotsPerItem; ++i)
      fill(seen[i] + 1, std::min(seen[i + 1], seen[i] | (kBlock - 1)), at + i + 1);
  }

  GEOMOPS_HD int group_at(int at) const { return at < count ? static_cast<int>(slots[at].group) : groups; }

  GEOMOPS_HD void fill(int first, int last, int start) const {
    for (int group = first; group <= last; ++group) starts[group] = start;
  }
};

}  // namespace detail

// Arranges make(0), ..., make(count - 1), whose `group` is below `groups`, or equal to it to drop the row.
// `slots` has room for `count` entries and `starts` for groups + 1.
template <typename Backend, typename Make>
Segments group_by_index(const Backend& on, int count, int groups, const Make& make, Slot* slots, int* starts) {
  sort_slots(on, count, groups, make, slots);
  const detail::FindStarts find{slots, count, groups, starts};
  parallel_for(on, find.items(), find);
  return {slots, starts, count, groups};
}

}  // namespace geomops
