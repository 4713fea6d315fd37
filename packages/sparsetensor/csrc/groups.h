// Rows that an index puts in groups (points in voxels, voxels in samples): reductions from rows to groups, and the
// gathers that are their transposes. A row whose index is -1 is in no group.
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"
#include "geomops/group/segments.h"

namespace geomops::sparsetensor {

// A vector or matrix of group numbers, read in C order. Every entry is checked as it is read.
struct GroupIndex {
  Indices entries;
  int width, count, groups;
  bool allows_none;
  const char* name;

  GroupIndex(const Tensor& index, const char* name, int64_t groups, bool allows_none)
      : entries(index.indices(name)),
        width(checked_count(index.columns(), "columns")),
        count(checked_count(index.shape.elements(), "indices")),
        groups(checked_count(groups, "groups")),
        allows_none(allows_none),
        name(name) {
    require(index.shape.axes == 1 || index.shape.axes == 2, name, " has shape ", index.shape, ", expected 1 or 2 axes");
  }

  // `groups` stands for none.
  GEOMOPS_HD int operator()(int row, int column) const {
    const int64_t entry = entries(row, column);
    if (entry == -1 && allows_none) return groups;
#ifdef __CUDA_ARCH__
    return static_cast<int>(checked_index(entry, groups, "index", row));  // `name` is in the host's memory
#else
    return static_cast<int>(checked_index(entry, groups, name, row));
#endif
  }

  GEOMOPS_HD Slot operator()(int64_t item) const {
    const int at = static_cast<int>(item);
    return {static_cast<uint32_t>(width == 1 ? (*this)(at, 0) : (*this)(at / width, at % width)), at};
  }
};

// A layout is one int32 tensor: the sorted slots, then the start of each group and the end of the last.
inline Segments segments_of(const Tensor& layout, int count) {
  require(layout.dtype == Dtype::int32 && layout.shape.axes == 1 && layout.strides[0] == 1 &&
              layout.rows() > int64_t{2} * count,
          "layout is ", layout.dtype, " of shape ", layout.shape, ", expected the contiguous layout of ", count,
          " rows");
  const int groups = checked_count(layout.rows() - int64_t{2} * count - 1, "groups");
  return {layout.as<Slot>(), layout.as<int>() + int64_t{2} * count, count, groups};
}

inline int channels_of(const Tensor& matrix, const char* name) {
  require_axes(matrix, name, 2);
  return checked_count(matrix.columns(), "channels");
}

// A reduction reads only the layout. Its op carries the index for backward.
template <typename Backend>
struct Groups {
  static Tensor sort_groups(const Backend& on, const Tensor& index, int64_t size);
  // Each group's sum, over its size if `mean`. An empty group gives 0.
  static Tensor group_sum(const Backend& on, const Tensor& rows, const Tensor& index, const Tensor& layout, bool mean);
  // The transpose: each row gets its group's values, or 0. Only a mean needs the layout.
  static Tensor group_gather(const Backend& on, const Tensor& values, const Tensor& index, const OptionalTensor& layout,
                             bool mean);
  // Each group's maxima, and the first rows that hold them. NaN wins. An empty group gives 0 and the row count.
  static std::tuple<Tensor, Tensor> group_max(const Backend& on, const Tensor& rows, const Tensor& index,
                                              const Tensor& layout);
  // Sends each of a group's values to the row that won it. The other rows get 0.
  static Tensor route_to_winners(const Backend& on, const Tensor& values, const Tensor& index, const Tensor& winners);

  // For the other topics, so that the sort is compiled once.
  static Tensor layout_of(const Backend& on, const GroupIndex& index);
};

}  // namespace geomops::sparsetensor
