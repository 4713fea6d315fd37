#include "probe.h"

#include "geomops/core/map_rows.h"
#include "geomops/group/by_index.h"
#include "geomops/group/by_rows.h"
#include "geomops/group/reduce.h"

namespace geomops::probe {
namespace {

template <typename From, typename To>
struct Convert {
  Matrix<const From> matrix;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t row, const Columns& columns) const {
    const auto pack = columns.load(matrix, row);
    return make_pack<Columns::kCount>([&](int i) { return To(static_cast<float>(pack[i])); });
  }
};

struct KeySlots {
  Indices keys;
  int64_t limit;

  GEOMOPS_HD Slot operator()(int64_t row) const {
    return {static_cast<uint32_t>(checked_index(keys(row), limit, "keys", row)), static_cast<int>(row)};
  }
};

struct NumberNonZero {
  Indices marks;
  int* before;

  GEOMOPS_HD bool marked(int item) const { return marks(item) != 0; }
  GEOMOPS_HD void visit(int item, bool, int number) const { before[item] = number; }
};

struct Hash {
  struct State {
    uint32_t hash, scale;
  };
  Matrix<const uint32_t> values;
  Matrix<uint32_t> out;

  GEOMOPS_HD static void clear(State& state) { state = {0, 1}; }
  GEOMOPS_HD static void merge(State& state, State later) {
    state = {state.hash * later.scale + later.hash, state.scale * later.scale};
  }
  template <typename Columns>
  GEOMOPS_HD auto fetch(int row, const Columns& columns) const {
    return columns.view(values, row);
  }
  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int) const {
    return {fetched[i], 31};
  }
  template <typename Columns>
  GEOMOPS_HD void finish(int group, int size, const Columns& columns,
                         const Pack<State, Columns::kCount>& states) const {
    columns.store(out, group, make_pack<Columns::kCount>([&](int i) { return states[i].hash + size; }));
  }
};

}  // namespace

template <typename Backend>
std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, uintptr_t> Probe<Backend>::describe(
    const Backend&, const Tensor& tensor) {
  std::ostringstream dtype;
  dtype << tensor.dtype;
  const int axes = tensor.shape.axes;
  return {dtype.str(),
          {tensor.shape.sizes, tensor.shape.sizes + axes},
          {tensor.strides, tensor.strides + axes},
          reinterpret_cast<uintptr_t>(tensor.data)};
}

template <typename Backend>
Tensor Probe<Backend>::convert(const Backend& on, const Tensor& matrix, const Tensor& like) {
  Tensor out = empty(on, like.dtype, matrix.shape);
  const auto run = [&](auto from, auto to) {
    using From = typename decltype(from)::type;
    using To = typename decltype(to)::type;
    const Convert<From, To> body{matrix.matrix<const From>()};
    map_rows(on, matrix.rows(), RowWidth<Half>(matrix.columns(), body.matrix, out.matrix<To>()), body,
             out.matrix<To>());
  };
  if (matrix.dtype == Dtype::float32) {
    dispatch_floating(like.dtype, "like", [&](auto to) { run(Type<float>{}, to); });
  } else {
    require(like.dtype == Dtype::float32, "one side must be float32");
    dispatch_floating(matrix.dtype, "matrix", [&](auto from) { run(from, Type<float>{}); });
  }
  return out;
}

template <typename Backend>
Tensor Probe<Backend>::sort(const Backend& on, const Tensor& keys, uint32_t largest_key) {
  Tensor slots = empty(on, Dtype::int32, {keys.rows(), 2});
  sort_slots(on, keys.rows(), largest_key, KeySlots{keys.indices("keys"), int64_t{largest_key} + 1}, slots.as<Slot>());
  return slots;
}

template <typename Backend>
std::tuple<Tensor, int> Probe<Backend>::number(const Backend& on, const Tensor& marks) {
  Tensor before = empty(on, Dtype::int32, marks.shape);
  int total = -1;
  number_marked(on, marks.rows(), NumberNonZero{marks.indices("marks"), before.as<int>()}, &total);
  return {std::move(before), total};
}

template <typename Backend>
std::tuple<Tensor, int> Probe<Backend>::group_rows(const Backend& on, const Tensor& matrix) {
  const int rows = matrix.rows();
  Tensor slots = empty(on, Dtype::int32, {rows, 2});
  const Scratch<int> starts(on, rows + 1);
  const Indices keys = matrix.indices("matrix");
  const auto extents = measure_columns(on, keys, rows, matrix.columns());
  const Segments segments = group_by_rows(on, keys, rows, extents, slots.as<Slot>(), starts.data());
  return {std::move(slots), segments.groups};
}

template <typename Backend>
Tensor Probe<Backend>::hash_groups(const Backend& on, const Tensor& values, const Tensor& index, int groups) {
  const Scratch<Slot> slots(on, values.rows());
  const Scratch<int> starts(on, groups + 1);
  const KeySlots make{index.indices("index"), groups + 1};
  const Segments segments = group_by_index(on, values.rows(), groups, make, slots.data(), starts.data());
  Tensor out = empty(on, Dtype::int32, values.shape.with_rows(groups));
  const Hash hash{values.matrix<const uint32_t>(), out.matrix<uint32_t>()};
  reduce_segments(on, segments, RowWidth<uint32_t>(values.columns(), hash.values, hash.out), hash);
  return out;
}

template struct Probe<Backend>;

}  // namespace geomops::probe
