// Sums of rows in float64, in a fixed order, without a float64 copy of the rows.
#include "geomops/group/by_index.h"
#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "structure.h"

namespace geomops::spc {
namespace {

// The terms of a Sum. Their dtype is a run-time choice, so that the reduction is compiled once.
struct AnyRows {
  const void* data;
  int64_t row_stride, column_stride;
  Dtype dtype;

  template <typename T>
  GEOMOPS_HD double read(int64_t at) const {
    return static_cast<double>(widen(static_cast<const T*>(data)[at]));
  }

  GEOMOPS_HD double operator()(int64_t row, int64_t column) const {
    const int64_t at = row * row_stride + column * column_stride;
    if (dtype == Dtype::float32) return read<float>(at);
    if (dtype == Dtype::float64) return read<double>(at);
    if (dtype == Dtype::float16) return read<Half>(at);
    if (dtype == Dtype::bfloat16) return read<BFloat16>(at);
    if (dtype == Dtype::int64) return read<int64_t>(at);
    if (dtype == Dtype::int32) return read<int32_t>(at);
    if (dtype == Dtype::int16) return read<int16_t>(at);
    return dtype == Dtype::int8 ? read<int8_t>(at) : read<uint8_t>(at);
  }

  template <int N>
  GEOMOPS_HD auto fetch(int64_t row, const SpacedColumns<N>& columns) const {
    return make_pack<N>([&](int i) { return columns.has(i) ? (*this)(row, columns.first + i * columns.step) : 0.0; });
  }
#ifndef __CUDACC__
  void fetch(int64_t row, const PrefetchColumns&) const {
    __builtin_prefetch(static_cast<const char*>(data) + row * row_stride * size_of(dtype));
  }
#endif

  template <typename Fetched>
  GEOMOPS_HD double lift(const Fetched& fetched, int i, int) const {
    return fetched[i];
  }
};

struct SlotOfRow {
  Indices index;
  int groups;

  GEOMOPS_HD Slot operator()(int64_t row) const {
    return {static_cast<uint32_t>(checked_index(index(row), groups, "index", row)), static_cast<int>(row)};
  }
};

}  // namespace

template <typename Backend>
Tensor Pooling<Backend>::sum_rows(const Backend& on, const Tensor& values, const Tensor& index, int64_t groups) {
  require_axes(values, "values", 2);
  require(values.dtype != Dtype::other, "values has an unsupported dtype");
  require_like(index, "index", index.dtype, {values.rows()});
  const int rows = checked_count(values.rows(), "rows"), channels = checked_count(values.columns(), "channels");
  const SlotOfRow slot_of_row{index.indices("index"), checked_count(groups, "groups")};
  Tensor out = empty(on, Dtype::float64, {groups, channels});
  const Scratch<Slot> slots(on, rows);
  const Scratch<int> starts(on, groups + 1);
  const Segments segments = group_by_index(on, rows, groups, slot_of_row, slots.data(), starts.data());
  const AnyRows terms{values.data, values.strides[0], values.strides[1], values.dtype};
  reduce_segments(on, segments, RowWidth<double>(channels, out.matrix<double>()),
                  Sum<double, AnyRows>{terms, {{}, false}, out.matrix<double>()});
  return out;
}

template struct Pooling<Backend>;

}  // namespace geomops::spc
