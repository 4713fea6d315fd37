// Batch norm of [N, C] features, with the residual add and the ReLU that follow it in a block:
//   out = relu((input - mean) / sqrt(variance + eps) * weight + bias + residual), rounded once.
// Each [C] vector has the input's dtype, or float32 if that is a 16-bit one.
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

template <typename Backend>
struct BatchNorm {
  // With given statistics. A vector that is left out changes nothing.
  static Tensor normalize(const Backend& on, const Tensor& input, const OptionalTensor& residual,
                          const OptionalTensor& mean, const OptionalTensor& variance, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, bool relu);

  // With the input's own statistics, which are also returned: [2, C] means and biased variances. Updates the running
  // statistics and adds one to `batches`, in place.
  static std::tuple<Tensor, Tensor> batch_norm(const Backend& on, const Tensor& input, const OptionalTensor& residual,
                                               const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                                               const Tensor& running_variance, const Tensor& batches, double momentum,
                                               double eps, bool relu);

  // The gradients of the input, residual, weight and bias, the last two in the statistics' dtype. After a ReLU, pass
  // `out` if there was a residual, and otherwise `bias`, from which the signs are worked out again without reading
  // `out`. `frozen` statistics were given, and did not come from the input.
  static std::tuple<Tensor, OptionalTensor, Tensor, Tensor> batch_norm_gradients(
      const Backend& on, const Tensor& grad, const Tensor& input, const Tensor& statistics, const Tensor& weight,
      const OptionalTensor& bias, const OptionalTensor& out, double eps, bool frozen);
};

}  // namespace geomops::sparsetensor
