// Ray tracing through one octree.
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::spc {

template <typename Backend>
struct Tracing {
  // For each node of `level` that a ray enters: the ray, the node's point index, and the first `depths` (0, 1 or 2) of
  // its entry and exit. `hierarchy` is int16. Waits for the device.
  static std::tuple<Tensor, Tensor, Tensor> raytrace(const Backend& on, const Tensor& octree, const Tensor& hierarchy,
                                                     const Tensor& exsum, const Tensor& origin, const Tensor& direction,
                                                     int64_t level, int depths);
};

}  // namespace geomops::spc
