// Packs: runs of rows, each opened by a true entry of the bool vector `boundaries`. Features are [rows, channels].
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::spc {

template <typename Backend>
struct PackOps {
  // The next row minus this one, 0 in a pack's last row; or the transpose of that map.
  static Tensor pack_diff(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool transposed);

  // Each pack's sum or product. Waits for the device.
  static Tensor pack_reduce(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool product);

  // Gives every row its pack's row of `totals`.
  static Tensor pack_spread(const Backend& on, const Tensor& totals, const Tensor& boundaries);

  // Running sums or products.
  static Tensor pack_scan(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool product,
                          bool exclusive, bool reverse);

  // h = 0 in a pack's first row, and scale * h + shift of the row before in the others. The gradients of running
  // products, and its own, have this form, which needs no division.
  static Tensor pack_recur(const Backend& on, const Tensor& scale, const Tensor& shift, const Tensor& boundaries,
                           bool reverse);
};

template <typename Backend>
struct Integration {
  // Each pack's sum of weight * feats; the weights, transmittance * (1 - exp(-tau)); and the transmittance,
  // exp(-cumsum(tau)), in float32 or float64. Waits for the device.
  static std::tuple<Tensor, Tensor, Tensor> integrate(const Backend& on, const Tensor& feats, const Tensor& tau,
                                                      const Tensor& boundaries, bool exclusive);

  // The gradients of feats and tau.
  static std::tuple<Tensor, Tensor> integrate_backward(const Backend& on, const Tensor& grad_totals,
                                                       const OptionalTensor& grad_weights, const Tensor& feats,
                                                       const Tensor& tau, const Tensor& transmittance,
                                                       const Tensor& boundaries, bool exclusive);
};

}  // namespace geomops::spc
