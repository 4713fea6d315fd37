// The entry points.
#pragma once

#include <array>
#include <utility>

#include "geomops/core/tensor.h"

namespace geomops::correlation {

// kernel_size, patch_size, stride, padding, dilation and dilation_patch, each as height then width.
using Settings = std::array<int64_t, 12>;

template <typename Backend>
struct Correlation {
  static Tensor forward(const Backend& on, const Tensor& input1, const Tensor& input2, const Settings& settings,
                        bool tf32);

  // The gradients of both inputs. One that is not wanted has no elements.
  static std::pair<Tensor, Tensor> backward(const Backend& on, const Tensor& grad, const Tensor& input1,
                                            const Tensor& input2, const Settings& settings, bool want1, bool want2,
                                            bool tf32);
};

}  // namespace geomops::correlation
