// Channel-wise reductions over a neighbour table: local pooling and the channel-wise convolution.
//
// `neighbours` is contiguous int32 [taps, outputs], and column p lists the input rows, or -1, of output row order[p].
// Terms are taken in order of their taps, and absent ones are never read. The table is the caller's own, so its entries
// are not checked.
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

template <typename Backend>
struct Windows {
  // The sum of rows[input] * weight[tap], plus bias. Each term is divided by input_counts[input], and each sum by
  // output_counts[output]. All four are optional, but only a sum with weights has a bias, and only one without, counts.
  static Tensor window_sum(const Backend& on, const Tensor& rows, const Tensor& neighbours, const OptionalTensor& order,
                           const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& input_counts,
                           const OptionalTensor& output_counts);

  // [parts, taps, channels], in the type that sums run in: rows[input] * others[output], summed over a part of the
  // table.
  static Tensor window_products(const Backend& on, const Tensor& rows, const Tensor& others, const Tensor& neighbours,
                                const OptionalTensor& order);

  // (maxima, the first tap that has each). An empty window gives 0 and -1, and NaN wins. Unless `with_winners`, the
  // second result has no rows.
  static std::tuple<Tensor, Tensor> window_max(const Backend& on, const Tensor& rows, const Tensor& neighbours,
                                               const OptionalTensor& order, bool with_winners);

  // The sum of the terms whose tap is a winner. `winners` has a row for each output or, if `reversed`, for each input,
  // and then counts taps from the last.
  static Tensor window_select(const Backend& on, const Tensor& rows, const Tensor& winners, const Tensor& neighbours,
                              const OptionalTensor& order, bool reversed);

  // The sum of rows[input] over the terms where keys[input] equals output_keys[output], or both are NaN.
  static Tensor window_ties(const Backend& on, const Tensor& rows, const Tensor& keys, const Tensor& output_keys,
                            const Tensor& neighbours, const OptionalTensor& order);
};

}  // namespace geomops::sparsetensor
