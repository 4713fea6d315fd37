// What kernels see of a tensor: plain pointers and strides, which own nothing and copy freely.
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/macros.h"

namespace geomops {

template <typename T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0, column_stride = 1;

  GEOMOPS_HD T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  // False for an optional argument that was left out.
  GEOMOPS_HD explicit operator bool() const { return data != nullptr; }
  template <typename Const, typename = std::enable_if_t<std::is_same_v<Const, const T>>>
  GEOMOPS_HD operator Matrix<Const>() const {
    return {data, row_stride, column_stride};
  }
};

// A vector or matrix of int32 or int64. The width is a run-time choice: a uniform branch costs less than
// compiling every kernel twice.
struct Indices {
  const void* data = nullptr;
  int64_t row_stride = 1, column_stride = 0;
  bool wide = false;

  GEOMOPS_HD int64_t operator()(int64_t row, int64_t column = 0) const {
    const int64_t at = row * row_stride + column * column_stride;
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

}  // namespace geomops
