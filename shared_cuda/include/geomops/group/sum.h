// The reducer for sums and means. See reduce.h.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/half.h"

namespace geomops {

// The terms of a reduction when they are simply the rows of a matrix.
template <typename T>
struct Rows {
  using Value = Wide<T>;
  Matrix<const T> matrix;

  template <typename Columns>
  GEOMOPS_HD auto fetch(int64_t row, const Columns& columns) const {
    return columns.view(matrix, row);
  }
  template <typename Fetched>
  GEOMOPS_HD Value lift(const Fetched& fetched, int i, int) const {
    return widen(fetched[i]);
  }
};

// From a group's total to its result: adds `initial` if there is one, divides for a mean, and rounds once.
template <typename T>
struct SumResult {
  Matrix<const T> initial;
  bool mean;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t group, int size, const Columns& columns,
                             Pack<Wide<T>, Columns::kCount> total) const {
    constexpr int kCount = Columns::kCount;
    if (initial) {
      const auto old = columns.load(initial, group);
      total = make_pack<kCount>([&](int i) { return widen(old[i]) + total[i]; });
    }
    if (mean && size > 1) total = make_pack<kCount>([&](int i) { return total[i] / size; });
    return make_pack<kCount>([&](int i) { return T(total[i]); });
  }
};

template <typename T, typename Terms = Rows<T>>
struct Sum : Terms {
  using State = Wide<T>;
  SumResult<T> result;
  Matrix<T> out;

  GEOMOPS_HD static void clear(State& state) { state = 0; }
  GEOMOPS_HD static void merge(State& state, State later) { state += later; }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int size, const Columns& columns, const Pack<State, Columns::kCount>& total) const {
    columns.store(out, group, result(group, size, columns, total));
  }
};

}  // namespace geomops
