// Grouping when every row already knows its group's number. Nothing waits for the device.
#pragma once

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

// A search for each group costs the same however many groups are empty.
struct FindStarts {
  const Slot* slots;
  int count;
  int* starts;

  GEOMOPS_HD void operator()(int64_t group) const {
    starts[group] = first_where(count, [&](int at) { return slots[at].group >= static_cast<uint32_t>(group); });
  }
};

}  // namespace detail

// Arranges make(0), ..., make(count - 1), whose `group` is below `groups`, or equal to it to drop the row.
// `slots` has room for `count` entries and `starts` for groups + 1.
template <typename Backend, typename Make>
Segments group_by_index(const Backend& on, int count, int groups, const Make& make, Slot* slots, int* starts) {
  sort_slots(on, count, groups, make, slots);
  parallel_for(on, groups + 1, detail::FindStarts{slots, count, starts});
  return {slots, starts, count, groups};
}

}  // namespace geomops
