// Passes over the rows of [N, C] matrices, in which each column has constants of its own.
//
// A *map* stores out(r, c) = pass(the inputs at (r, c), pass.constants(c)). A *reduction* also adds the element to its
// column's `Sums`, which merge() joins and finish(c, sums) puts away. An input or `out` may be null: it then reads as
// zero, or is not stored. map_columns() runs a map, and reduce_then_map() a reduction and then a map, which may read
// whatever the reduction stored and finished. The order of the sums depends on the sizes and the chip alone.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

template <typename T, int kInputs, int kConstants, int kSums = 0>
struct Pass {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputCount = kInputs, kConstantCount = kConstants, kSumCount = kSums ? kSums : 1;
  static constexpr bool kReduces = kSums > 0;
  using Values = Pack<W, kInputs>;
  using Constants = Pack<W, kConstants>;
  using Sums = Pack<W, kSumCount>;

  Matrix<const T> inputs[kInputs];
  Matrix<T> out;
};

}  // namespace geomops::sparsetensor
