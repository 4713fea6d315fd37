// Products with a sparse matrix whose terms are given as [M, K] matrices: term (m, k) adds
// weights[m, k] * values[sources[m, k]] to row targets[m, k] of the result.
//
// One of the two indices may be left out, and is then m. The other is a table, in which -1 drops a term: without
// targets this is interpolation from K corners, and without sources it is splatting onto them.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

template <typename Backend>
struct Products {
  // `size` rows. Weights are float64 for float64 values, and float32 for the rest.
  static Tensor sparse_product(const Backend& on, const Tensor& values, const OptionalTensor& targets,
                               const OptionalTensor& sources, const Tensor& weights, int64_t size);
  // For each term, left[target] . right[source]: a weight's gradient.
  static Tensor term_dots(const Backend& on, const Tensor& left, const Tensor& right, const OptionalTensor& targets,
                          const OptionalTensor& sources);
};

template <typename Backend>
struct Corners {
  // For float [M, 1 + D] points and D strides: the 2^D corners of each point's cell, first axis fastest, as
  // int32 [M * 2^D, 1 + D]; their multilinear weights [M, 2^D], in float64 if `wide`; and which of them int32 can hold.
  static std::tuple<Tensor, Tensor, Tensor> cell_corners(const Backend& on, const Tensor& points,
                                                         const std::vector<int>& stride, bool wide);
};

}  // namespace geomops::sparsetensor
