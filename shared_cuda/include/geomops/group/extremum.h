// The reducer for maxima and minima, and its gradient. See reduce.h.
#pragma once

#include <limits>
#include <type_traits>

#include "geomops/group/segments.h"
#include "geomops/group/sum.h"

namespace geomops {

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

// The part of a group's values that a slot's row won, and 0 elsewhere: an extremum's gradient.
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

}  // namespace geomops
