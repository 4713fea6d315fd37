// spread(on, groups, width, body, out) goes from groups to rows: it stores body(slot, columns) in each slot's row of
// `out`, and zeros in the rows that were dropped.
#pragma once

#include "geomops/core/map_rows.h"
#include "grouping.h"

namespace geomops::scatter {
namespace detail {

template <typename Body>
struct SpreadRow {
  AllSlots slots;
  Body body;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t item, const Columns& columns) const -> decltype(body(Slot{}, columns)) {
    const Slot slot = slots(item);
    if (slots.is_dropped(slot)) return {};
    return body(slot, columns);
  }
};

struct RowOfSlot {
  const Slot* sorted;

  GEOMOPS_HD int64_t operator()(int64_t item) const { return sorted ? sorted[item].row : item; }
};

}  // namespace detail

template <typename Backend, typename Width, typename Body, typename T>
void spread(const Backend& on, const GroupsArgument& groups, const Width& width, const Body& body, Matrix<T> out) {
  const AllSlots slots = groups.all_slots();
  map_rows(on, groups.rows, width, detail::SpreadRow<Body>{slots, body}, out, detail::RowOfSlot{slots.sorted});
}

}  // namespace geomops::scatter
