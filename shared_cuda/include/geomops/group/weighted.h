// The terms of a Sum (see sum.h) when each is a weight times a row: source.row(term) and source.weight(term) say which.
#pragma once

#include "geomops/group/sum.h"

namespace geomops {

template <typename T, typename Source>
struct WeightedRows {
  using Value = Wide<T>;
  Matrix<const T> matrix;
  Source source;

  template <typename Row>
  struct Fetched {
    Row row;
    Value weight;
  };

  template <typename Columns>
  GEOMOPS_HD auto fetch(int term, const Columns& columns) const {
    const auto row = columns.view(matrix, source.row(term));
    return Fetched<std::remove_const_t<decltype(row)>>{row, source.weight(term)};
  }
  template <typename Row>
  GEOMOPS_HD Value lift(const Fetched<Row>& fetched, int i, int) const {
    return fetched.weight * widen(fetched.row[i]);
  }
};

}  // namespace geomops
