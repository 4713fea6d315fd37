#include "geomops/group/accumulate.h"
#include "geomops/group/reduce.h"
#include "geomops/group/should_sort.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

// For a mean, a group's size is ends[group], less begins[group] if there are any.
template <typename T>
struct Gather {
  Matrix<const T> values;
  const int *begins, *ends;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto pack = columns.load(values, slot.group);
    if (!ends) return pack;
    const int size = ends[slot.group] - (begins ? begins[slot.group] : 0);
    return make_pack<Columns::kCount>([&](int i) { return T(widen(pack[i]) / size); });
  }
};

}  // namespace

template <typename Backend>
Tensor Sums<Backend>::sum(const Backend& on, const Tensor& src, const Tensor& groups, const OptionalTensor& initial,
                          std::optional<int64_t> size, bool mean) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  if (initial) require_like(*initial, "out", src.dtype, src.shape.with_rows(by.groups));
  return dispatch_number(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape.with_rows(by.groups));
    const Sum<T> reducer{{src.matrix<const T>()}, {matrix_or_null<const T>(initial), mean}, out.matrix<T>()};
    const RowWidth<T> width(channels, reducer.matrix, reducer.result.initial, reducer.out);
    if constexpr (!std::is_integral_v<T>) {
      if (by.is_raw() && !should_sort(on.device, by.rows, by.groups, channels)) {
        accumulate(on, by.rows, by.groups, width, by.raw_slots(), reducer);
        return out;
      }
    }
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

template <typename Backend>
Tensor Sums<Backend>::gather(const Backend& on, const Tensor& values, const Tensor& groups, int64_t rows, bool mean) {
  const int channels = checked_channels(values, "values");
  const GroupsArgument by(groups, rows, values.rows());
  const Scratch<int> sizes =
      mean && by.is_raw() ? count_groups(on, by.rows, by.groups, by.raw_slots()) : Scratch<int>{};
  const int* const starts = mean && !by.is_raw() ? by.layout().starts : nullptr;
  return dispatch_number(values.dtype, "values", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, values.shape.with_rows(rows));
    const Gather<T> body{values.matrix<const T>(), starts, starts ? starts + 1 : sizes.data()};
    spread(on, by, RowWidth<T>(channels, body.values, out.matrix<T>()), body, out.matrix<T>());
    return out;
  });
}

template struct Sums<Backend>;

}  // namespace geomops::scatter
