// How rows are grouped. An op takes its groups as one tensor: a raw index with an entry for each row, which it
// sorts if it must, or an int32 layout made here, which is longer and sorted already.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"
#include "geomops/group/extent.h"
#include "geomops/group/segments.h"

namespace geomops::scatter {

// A layout is the sorted slots, then the start of each group and the end of the last. groups.py reads it too.
struct Layout {
  Slot* slots;
  int* starts;

  Layout(int* data, int64_t rows) : slots(reinterpret_cast<Slot*>(data)), starts(data + 2 * rows) {}

  static int64_t length(int64_t rows, int64_t groups) { return 2 * rows + groups + 1; }
};

// The slot of each row under a raw index.
struct IndexSlots {
  Indices index;
  int groups;

  GEOMOPS_HD Slot slot(int64_t value, int64_t row) const {
    return {static_cast<uint32_t>(checked_index(value, groups, "index", row)), static_cast<int>(row)};
  }
  GEOMOPS_HD Slot operator()(int64_t row) const { return slot(index(row), row); }
};

// Every row's slot, in the order best for sending groups' values to their rows: by group if they are sorted, which
// reads each value once, and otherwise by row.
struct AllSlots {
  const Slot* sorted;
  IndexSlots raw;

  GEOMOPS_HD Slot operator()(int64_t item) const { return sorted ? sorted[item] : raw(item); }
  GEOMOPS_HD bool is_dropped(Slot slot) const { return slot.group >= static_cast<uint32_t>(raw.groups); }
};

// An op's `groups` argument, checked against its sizes. A layout knows its own number of groups.
class GroupsArgument {
 public:
  const int rows, groups;

  GroupsArgument(const Tensor& tensor, int64_t rows, std::optional<int64_t> size)
      : rows(checked_count(rows, "rows")),
        groups(checked_count(size.value_or(tensor.rows() - Layout::length(rows, 0)), "groups")),
        tensor_(tensor) {
    if (is_raw()) {
      require_like(tensor, "index", tensor.dtype == Dtype::int32 ? Dtype::int32 : Dtype::int64, {rows});
    } else {
      require_like(tensor, "the layout of the groups", Dtype::int32, {Layout::length(rows, groups)});
      require(tensor.strides[0] == 1, "the layout of the groups is not contiguous");
    }
  }

  bool is_raw() const { return tensor_.dtype == Dtype::int64 || tensor_.rows() == rows; }
  IndexSlots raw_slots() const { return {tensor_.indices("index"), groups}; }
  Layout layout() const { return {tensor_.as<int>(), rows}; }
  AllSlots all_slots() const { return {is_raw() ? nullptr : layout().slots, raw_slots()}; }

 private:
  const Tensor& tensor_;
};

// Segments, and their memory if they had to be made.
struct SortedGroups {
  Segments segments;
  Scratch<int> memory;
};

template <typename Backend>
struct Grouping {
  // The distinct rows of `coors`, and their layout, followed by unused room for as many groups as rows.
  static std::tuple<Tensor, Tensor> group_rows(const Backend& on, const Tensor& coors);
  static Tensor group_index(const Backend& on, const Tensor& index, int64_t size);
  // The layout of [batch * rows] rows in [batch * segments] groups, from a [batch, segments + 1] `indptr`.
  static Tensor group_csr(const Backend& on, const Tensor& indptr, int64_t rows);
  // A raw index into [outer, size, inner], flattened, from an [outer, rows, inner] index into its middle axis.
  static Tensor flatten_index(const Backend& on, const Tensor& index, int64_t size);

  // For the other topics, so that the sort is compiled once.
  static SortedGroups sorted(const Backend& on, const GroupsArgument& groups);
  static Segments sort_rows(const Backend& on, Indices matrix, int rows, const std::vector<Extent>& extents,
                            const Layout& layout);
};

}  // namespace geomops::scatter
