#include "groups.h"

#include "geomops/core/map_rows.h"
#include "geomops/group/by_index.h"
#include "geomops/group/extremum.h"
#include "geomops/group/reduce.h"

namespace geomops::sparsetensor {
namespace {

// A maximum that the first NaN wins, as in torch.amax, so that pooling cannot hide one.
template <typename T>
struct Maximum : Extremum<T> {
  using State = typename Extremum<T>::State;

  GEOMOPS_HD static void merge(State& state, const State& later) {
    const bool first_nan = (later.value != later.value) & (state.value == state.value);
    Extremum<T>::merge(state, later);
    state.value = first_nan ? later.value : state.value;
    state.row = first_nan ? later.row : state.row;
  }
};

// A group's values, over its size if there are `starts`.
template <typename T>
struct Share {
  Matrix<const T> values;
  const int* starts;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto pack = columns.load(values, slot.group);
    if (!starts) return pack;
    const int size = starts[slot.group + 1] - starts[slot.group];
    return make_pack<Columns::kCount>([&](int i) { return T(widen(pack[i]) / size); });
  }
};

// body(slot, columns) for a row that is in a group, and zeros for one that is not.
template <typename Body>
struct FromGroup {
  GroupIndex index;
  Body body;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t row, const Columns& columns) const -> decltype(body(Slot{}, columns)) {
    const int group = index(static_cast<int>(row), 0);
    if (group == index.groups) return {};
    return body(Slot{static_cast<uint32_t>(group), static_cast<int>(row)}, columns);
  }
};

GroupIndex row_index(const Tensor& index, int64_t groups) {
  require_axes(index, "index", 1);
  return {index, "index", groups, true};
}

Segments segments_of_rows(const Tensor& rows, const Tensor& index, const Tensor& layout) {
  require(index.shape == Shape{rows.rows()}, "index has shape ", index.shape, ", expected [", rows.rows(), "]");
  return segments_of(layout, checked_count(rows.rows(), "rows"));
}

}  // namespace

template <typename Backend>
Tensor Groups<Backend>::layout_of(const Backend& on, const GroupIndex& index) {
  const int64_t starts = int64_t{2} * index.count;
  Tensor layout = empty(on, Dtype::int32, {starts + index.groups + 1});
  group_by_index(on, index.count, index.groups, index, layout.as<Slot>(), layout.as<int>() + starts);
  return layout;
}

template <typename Backend>
Tensor Groups<Backend>::sort_groups(const Backend& on, const Tensor& index, int64_t size) {
  return layout_of(on, row_index(index, size));
}

template <typename Backend>
Tensor Groups<Backend>::group_sum(const Backend& on, const Tensor& rows, const Tensor& index, const Tensor& layout,
                                  bool mean) {
  const int channels = channels_of(rows, "features");
  const Segments segments = segments_of_rows(rows, index, layout);
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, {segments.groups, channels});
    const Sum<T> reducer{{rows.matrix<const T>()}, {{}, mean}, out.matrix<T>()};
    reduce_segments(on, segments, RowWidth<T>(channels, reducer.matrix, reducer.out), reducer);
    return out;
  });
}

template <typename Backend>
Tensor Groups<Backend>::group_gather(const Backend& on, const Tensor& values, const Tensor& index,
                                     const OptionalTensor& layout, bool mean) {
  const int channels = channels_of(values, "features");
  const GroupIndex by = row_index(index, values.rows());
  const int* starts = nullptr;
  if (mean) {
    require(layout.has_value(), "a mean needs a layout");
    const Segments segments = segments_of(*layout, by.count);
    require(segments.groups == by.groups, "layout has ", segments.groups, " groups, expected ", by.groups);
    starts = segments.starts;
  }
  return dispatch_floating(values.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, {by.count, channels});
    const FromGroup<Share<T>> body{by, {values.matrix<const T>(), starts}};
    map_rows(on, by.count, RowWidth<T>(channels, body.body.values, out.matrix<T>()), body, out.matrix<T>());
    return out;
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor> Groups<Backend>::group_max(const Backend& on, const Tensor& rows, const Tensor& index,
                                                      const Tensor& layout) {
  const int channels = channels_of(rows, "features");
  const Segments segments = segments_of_rows(rows, index, layout);
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, {segments.groups, channels}), winners = empty(on, Dtype::int32, out.shape);
    const Maximum<T> reducer{
        {{rows.matrix<const T>()}, 1, false, segments.slot_count, out.matrix<T>(), winners.matrix<int32_t>(), {}}};
    reduce_segments(on, segments, RowWidth<T>(channels, reducer.matrix, reducer.out), reducer);
    return std::tuple{std::move(out), std::move(winners)};
  });
}

template <typename Backend>
Tensor Groups<Backend>::route_to_winners(const Backend& on, const Tensor& values, const Tensor& index,
                                         const Tensor& winners) {
  const int channels = channels_of(values, "features");
  const GroupIndex by = row_index(index, values.rows());
  require_like(winners, "winners", Dtype::int32, values.shape);
  return dispatch_floating(values.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, {by.count, channels});
    const Route<T, int32_t> route{values.matrix<const T>(), winners.matrix<const int32_t>()};
    const RowWidth<T> width(channels, route.values, route.winners, out.matrix<T>());
    map_rows(on, by.count, width, FromGroup<Route<T, int32_t>>{by, route}, out.matrix<T>());
    return out;
  });
}

template struct Groups<Backend>;

}  // namespace geomops::sparsetensor
