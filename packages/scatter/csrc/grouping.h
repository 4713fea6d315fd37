// How rows are grouped. An op takes its groups as one tensor: a raw int64 index, which it sorts if it must, or
// an int32 layout made here, which is sorted already.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"
#include "geomops/group/extent.h"
#include "geomops/group/segments.h"

namespace geomops::scatter {

// The parts of a layout, in order. _groups.py reads the last two.
struct Layout {
  Slot* slots;    // [rows]
  int* group_of;  // [rows], -1 for a dropped row
  int* starts;    // [groups + 1], or longer

  Layout(const Tensor& layout, int64_t rows)
      : slots(layout.as<Slot>()), group_of(layout.as<int>() + 2 * rows), starts(group_of + rows) {}

  static int64_t length(int64_t rows, int64_t groups) { return 3 * rows + groups + 1; }
};

// The slot of each row under a raw index.
struct IndexSlots {
  Indices index;
  int groups;

  GEOMOPS_HD Slot operator()(int64_t row) const {
    return {static_cast<uint32_t>(checked_index(index(row), groups, "index", row)), static_cast<int>(row)};
  }
};

// An op's `groups` argument, checked against its sizes.
class GroupsArgument {
 public:
  const int rows, groups;

  GroupsArgument(const Tensor& tensor, int64_t rows, int64_t groups)
      : rows(checked_count(rows, "rows")), groups(checked_count(groups, "groups")), tensor_(tensor) {
    require_axes(tensor, "index", 1);
    if (is_raw()) {
      require(tensor.rows() == rows, "index has ", tensor.rows(), " entries, expected ", rows);
    } else {
      require(tensor.dtype == Dtype::int32 && tensor.rows() >= Layout::length(rows, groups) && tensor.strides[0] == 1,
              "groups is not a layout of ", rows, " rows in ", groups, " groups");
    }
  }

  bool is_raw() const { return tensor_.dtype == Dtype::int64; }
  IndexSlots raw_slots() const { return {tensor_.indices("index"), groups}; }
  Layout layout() const { return {tensor_, rows}; }
  Indices group_of() const { return is_raw() ? tensor_.indices("index") : Indices{layout().group_of}; }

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
  // The distinct rows of `coors`, and their layout.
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
