#include "grouping.h"

#include "geomops/core/map_rows.h"
#include "geomops/group/by_index.h"
#include "geomops/group/by_rows.h"
#include "sort_index.h"

namespace geomops::scatter {
namespace {

template <typename T>
struct FirstRow {
  Matrix<const T> coors;
  Segments segments;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t group, const Columns& columns) const {
    return columns.load(coors, segments.slots[segments.starts[group]].row);
  }
};

// Each offset lies between the one before it and `rows`. Without a batch, the offsets are the starts.
struct CheckOffsets {
  Indices indptr;
  int segments, rows;
  int* starts;

  GEOMOPS_HD void operator()(int64_t item) const {
    const int64_t batch = item / (segments + 1), at = item % (segments + 1);
    const int64_t offset = checked_index(indptr(batch, at), int64_t{rows} + 1, "indptr", item);
    if (at > 0 && offset < indptr(batch, at - 1)) {
#ifdef __CUDA_ARCH__
      __assert_fail("indptr decreases", __FILE__, __LINE__, "segment_csr");
#else
      fail<std::invalid_argument>("indptr decreases at position ", at, ", expected non-decreasing offsets");
#endif
    }
    if (starts) starts[at] = static_cast<int>(offset);
  }
};

// A row outside every segment is dropped.
struct CsrSlots {
  Indices indptr;
  int segments, rows, groups;

  GEOMOPS_HD Slot operator()(int64_t item) const {
    const int batch = static_cast<int>(item) / rows, row = static_cast<int>(item) % rows;
    const int segment = first_where(segments + 1, [&](int at) { return indptr(batch, at) > row; }) - 1;
    const int group = segment >= 0 && segment < segments ? batch * segments + segment : groups;
    return {static_cast<uint32_t>(group), static_cast<int>(item)};
  }
};

struct FlattenIndex {
  const int64_t* index;
  int64_t outer_stride, row_stride, inner_stride;
  int rows, inner, size;
  int64_t* flat;

  GEOMOPS_HD void operator()(int64_t item) const {
    const int line = static_cast<int>(item) / inner, within = static_cast<int>(item) % inner, outer = line / rows;
    const int64_t value = index[outer * outer_stride + line % rows * row_stride + within * inner_stride];
    flat[item] = (int64_t{outer} * size + checked_index(value, size, "index.flatten()", item)) * inner + within;
  }
};

template <typename Backend>
Segments lay_out(const Backend& on, int rows, const IndexSlots& index, const Layout& layout) {
  sort_index(on, rows, index, layout.slots);
  const geomops::detail::FindStarts find{layout.slots, rows, index.groups, layout.starts};
  parallel_for(on, find.items(), find);
  return {layout.slots, layout.starts, rows, index.groups};
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Grouping<Backend>::group_rows(const Backend& on, const Tensor& coors) {
  require(coors.shape.axes == 2 && coors.columns() > 0, "coors has shape ", coors.shape, ", expected [N, D], D >= 1");
  const Indices matrix = coors.indices("coors");
  const int rows = checked_count(coors.rows(), "points"), columns = checked_count(coors.columns(), "columns");
  Tensor layout = empty(on, Dtype::int32, {Layout::length(rows, rows)});
  const Segments segments =
      sort_rows(on, matrix, rows, measure_columns(on, matrix, rows, columns), {layout.as<int>(), rows});
  Tensor keys = empty(on, coors.dtype, {segments.groups, columns});
  const auto copy_keys = [&](auto type) {
    using T = typename decltype(type)::type;
    const FirstRow<T> body{coors.matrix<const T>(), segments};
    map_rows(on, segments.groups, RowWidth<T>(columns, body.coors, keys.matrix<T>()), body, keys.matrix<T>());
  };
  matrix.wide ? copy_keys(Type<int64_t>{}) : copy_keys(Type<int32_t>{});
  return {std::move(keys), std::move(layout)};
}

template <typename Backend>
Tensor Grouping<Backend>::group_index(const Backend& on, const Tensor& index, int64_t size) {
  require_axes(index, "index", 1);
  const int rows = checked_count(index.rows(), "rows"), groups = checked_count(size, "groups");
  Tensor layout = empty(on, Dtype::int32, {Layout::length(rows, groups)});
  lay_out(on, rows, {index.indices("index"), groups}, {layout.as<int>(), rows});
  return layout;
}

template <typename Backend>
Tensor Grouping<Backend>::group_csr(const Backend& on, const Tensor& indptr, int64_t rows) {
  require(indptr.shape.axes == 2 && indptr.columns() > 0, "indptr has shape ", indptr.shape, ", expected [B, M + 1]");
  const int batch = checked_count(indptr.rows(), "offset lists"), length = checked_count(rows, "rows");
  const int segments = checked_count(indptr.columns() - 1, "segments");
  const int all_rows = checked_count(rows * batch, "rows"), groups = checked_count(int64_t{segments} * batch, "groups");
  Tensor layout = empty(on, Dtype::int32, {Layout::length(all_rows, groups)});
  const Layout parts(layout.as<int>(), all_rows);
  const Indices offsets = indptr.indices("indptr");
  parallel_for(on, indptr.shape.elements(),
               CheckOffsets{offsets, segments, length, batch == 1 ? parts.starts : nullptr});
  const CsrSlots make{offsets, segments, length, groups};
  if (batch == 1) {
    fill_slots(on, all_rows, make, parts.slots);
  } else {
    // Dropped rows may lie between batch items, and sorting moves them to the end.
    group_by_index(on, all_rows, groups, make, parts.slots, parts.starts);
  }
  return layout;
}

template <typename Backend>
Tensor Grouping<Backend>::flatten_index(const Backend& on, const Tensor& index, int64_t size) {
  require(index.shape.axes == 3 && index.dtype == Dtype::int64, "index is not an int64 tensor of 3 axes");
  const int count = checked_count(index.shape.elements(), "index entries");
  Tensor flat = empty(on, Dtype::int64, {count});
  parallel_for(on, count,
               FlattenIndex{index.as<int64_t>(), index.strides[0], index.strides[1], index.strides[2],
                            static_cast<int>(index.shape[1]), static_cast<int>(index.shape[2]),
                            checked_count(size, "groups"), flat.as<int64_t>()});
  return flat;
}

template <typename Backend>
SortedGroups Grouping<Backend>::sorted(const Backend& on, const GroupsArgument& argument) {
  const int rows = argument.rows, groups = argument.groups;
  if (!argument.is_raw()) return {{argument.layout().slots, argument.layout().starts, rows, groups}, {}};
  Scratch<int> memory(on, Layout::length(rows, groups));
  const Segments segments = lay_out(on, rows, argument.raw_slots(), {memory.data(), rows});
  return {segments, std::move(memory)};
}

template <typename Backend>
Segments Grouping<Backend>::sort_rows(const Backend& on, Indices matrix, int rows, const std::vector<Extent>& extents,
                                      const Layout& layout) {
  return group_by_rows(on, matrix, rows, extents, layout.slots, layout.starts);
}

template struct Grouping<Backend>;

}  // namespace geomops::scatter
