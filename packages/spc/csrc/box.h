// Cells as boxes in the cube [-1, 1]^3. Their centres and walls are exact in float32.
#pragma once

#include "geomops/core/math.h"
#include "octree.h"

namespace geomops::spc {

struct Box {
  float centre[3], half;

  GEOMOPS_HD Box(Cell cell, int level) : half(bit_cast<float>((127 - level) << 23)) {
    const int index[3] = {cell.x, cell.y, cell.z};
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) centre[axis] = float(2 * index[axis] + 1) * half - 1;
  }
};

// The children in the upper half of their parent along an axis, as a mask.
GEOMOPS_HD constexpr uint32_t upper_children(int axis) { return axis == 0 ? 0xf0 : axis == 1 ? 0xcc : 0xaa; }

// The lesser and the greater of two numbers, or `value` if `other` is NaN. For fmin the host would call a library.
template <typename Real>
GEOMOPS_HD Real lesser(Real value, Real other) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) return fminf(value, other);
#endif
  return other < value ? other : value;
}

template <typename Real>
GEOMOPS_HD Real greater(Real value, Real other) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) return fmaxf(value, other);
#endif
  return other > value ? other : value;
}

}  // namespace geomops::spc
