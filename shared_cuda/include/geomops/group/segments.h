// Rows arranged by group: what grouping produces and reductions consume.
#pragma once

#include <cstdint>

#include "geomops/core/macros.h"

namespace geomops {

// A row and its group. While rows are being sorted, `group` holds their key.
struct alignas(8) Slot {
  uint32_t group;
  int32_t row;
};

// Group g is slots[starts[g]] up to slots[starts[g + 1]], in input order. Slots before the first group or after
// the last are dropped rows, whose `group` is `groups` or more.
struct Segments {
  const Slot* slots;
  const int* starts;
  int slot_count, groups;

  GEOMOPS_HD int size(int64_t group) const { return starts[group + 1] - starts[group]; }
  GEOMOPS_HD bool has(uint32_t group) const { return group < static_cast<uint32_t>(groups); }
};

}  // namespace geomops
