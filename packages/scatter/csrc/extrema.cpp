#include <limits>

#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

// A maximum, and the first row that holds it. A minimum is the maximum of the mirrored values.
template <typename T>
struct Extremum : Rows<T> {
  using Value = Wide<T>;
  struct State {
    Value value;
    int row;
  };
  static constexpr int kNoRow = -1;
  static constexpr Value kLowest =
      std::is_integral_v<T> ? std::numeric_limits<Value>::lowest() : -std::numeric_limits<Value>::infinity();

  Value sign;  // 1 for a maximum, -1 for a minimum
  bool nan_is_absent;
  int rows;
  Matrix<T> out;
  Matrix<int32_t> winners;  // one of these two at most
  Matrix<int64_t> wide_winners;

  GEOMOPS_HD Value mirror(Value value) const {
    if constexpr (std::is_integral_v<T>) {
      return sign > 0 ? value : ~value;
    } else {
      return sign * value;
    }
  }

  GEOMOPS_HD static void clear(State& state) { state.value = kLowest, state.row = kNoRow; }

  // Both comparisons are false for NaN. The second lets the lowest value win a group that has nothing else.
  GEOMOPS_HD static void merge(State& state, const State& later) {
    const Value value = state.value, rival = later.value;
    const int row = state.row, rival_row = later.row;
    const bool wins = (rival > value) | ((rival == value) & (row == kNoRow));
    state.value = wins ? rival : value;
    state.row = wins ? rival_row : row;
  }

  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int row) const {
    return {mirror(widen(fetched[i])), row};
  }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int size, const Columns& columns, const Pack<State, Columns::kCount>& best) const {
    constexpr int kCount = Columns::kCount;
    const Value unwon = nan_is_absent || size == 0 ? Value{0} : mirror(kLowest);
    const auto value = [&](int i) { return T(best[i].row == kNoRow ? unwon : mirror(best[i].value)); };
    const auto row = [&](int i) { return best[i].row == kNoRow ? rows : best[i].row; };
    columns.store(out, group, make_pack<kCount>(value));
    if (winners) columns.store(winners, group, make_pack<kCount>(row));
    if (wide_winners) columns.store(wide_winners, group, make_pack<kCount>([&](int i) { return int64_t{row(i)}; }));
  }
};

template <typename T, typename Winner>
struct Route {
  Matrix<const T> values;
  Matrix<const Winner> winners;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto pack = columns.load(values, slot.group);
    const auto won_by = columns.load(winners, slot.group);
    return make_pack<Columns::kCount>([&](int i) { return won_by[i] == slot.row ? pack[i] : T{}; });
  }
};

template <typename Backend>
Tensor find_extrema(const Backend& on, const Tensor& src, const GroupsArgument& by, bool largest, bool nan_is_absent,
                    Matrix<int32_t> winners, Matrix<int64_t> wide_winners) {
  return dispatch_number(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape.with_rows(by.groups));
    const Extremum<T> reducer{{src.matrix<const T>()},
                              Wide<T>(largest ? 1 : -1),
                              nan_is_absent,
                              by.rows,
                              out.matrix<T>(),
                              winners,
                              wide_winners};
    const RowWidth<T> width(src.columns(), reducer.matrix, reducer.out);
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Extrema<Backend>::extremum(const Backend& on, const Tensor& src, const Tensor& groups,
                                                      std::optional<int64_t> size, bool largest, bool nan_is_absent,
                                                      bool wide) {
  checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  Tensor winners = empty(on, wide ? Dtype::int64 : Dtype::int32, src.shape.with_rows(by.groups));
  Tensor values =
      find_extrema(on, src, by, largest, nan_is_absent, wide ? Matrix<int32_t>{} : winners.matrix<int32_t>(),
                   wide ? winners.matrix<int64_t>() : Matrix<int64_t>{});
  return {std::move(values), std::move(winners)};
}

template <typename Backend>
Tensor Extrema<Backend>::extremum_values(const Backend& on, const Tensor& src, const Tensor& groups,
                                         std::optional<int64_t> size, bool largest, bool nan_is_absent) {
  checked_channels(src, "src");
  return find_extrema(on, src, GroupsArgument(groups, src.rows(), size), largest, nan_is_absent, {}, {});
}

template <typename Backend>
Tensor Extrema<Backend>::route(const Backend& on, const Tensor& values, const Tensor& groups, const Tensor& winners,
                               int64_t rows) {
  const int channels = checked_channels(values, "values");
  const GroupsArgument by(groups, rows, values.rows());
  const bool wide = winners.dtype == Dtype::int64;
  require_like(winners, "winners", wide ? Dtype::int64 : Dtype::int32, values.shape);
  return dispatch_floating(values.dtype, "values", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, values.shape.with_rows(rows));
    const auto send = [&](auto winner_type) {
      using Winner = typename decltype(winner_type)::type;
      const Route<T, Winner> body{values.matrix<const T>(), winners.matrix<const Winner>()};
      spread(on, by, RowWidth<T>(channels, body.values, body.winners, out.matrix<T>()), body, out.matrix<T>());
    };
    wide ? send(Type<int64_t>{}) : send(Type<int32_t>{});
    return out;
  });
}

template struct Extrema<Backend>;

}  // namespace geomops::scatter
