// Tensors of cells: [n, 3] integers in, int16 out.
#pragma once

#include <algorithm>

#include "octree.h"

namespace geomops::spc {

// The width is a run-time choice: a uniform branch costs less than compiling every kernel three times.
class Cells {
 public:
  Cells(const Tensor& tensor, const char* name)
      : data_(tensor.data), row_stride_(tensor.strides[0]), axis_stride_(tensor.strides[1]), dtype_(tensor.dtype) {
    require(dtype_ == Dtype::int16 || dtype_ == Dtype::int32 || dtype_ == Dtype::int64, name, " is ", dtype_,
            ", expected int16, int32 or int64");
    require(tensor.shape.axes == 2 && tensor.shape[1] == 3, name, " has shape ", tensor.shape, ", expected [n, 3]");
    size_ = checked_count(tensor.rows(), "cells");
  }

  GEOMOPS_HD int size() const { return size_; }

  GEOMOPS_HD Cell operator[](int64_t row) const {
    if (dtype_ == Dtype::int16) return read<int16_t>(row);
    return dtype_ == Dtype::int32 ? read<int32_t>(row) : read<int64_t>(row);
  }

 private:
  // A value far outside every grid keeps its sign and low bits, and is brought near enough to be added to safely.
  GEOMOPS_HD static int narrow(int64_t value) {
    constexpr int kFar = 1 << 24;
    if (value >= -kFar && value < kFar) return static_cast<int>(value);
    return static_cast<int>(value & (kFar - 1)) + (value < 0 ? -2 * kFar : kFar);
  }

  template <typename T>
  GEOMOPS_HD Cell read(int64_t row) const {
    const T* values = static_cast<const T*>(data_) + row * row_stride_;
    return {narrow(values[0]), narrow(values[axis_stride_]), narrow(values[2 * axis_stride_])};
  }

  const void* data_;
  int64_t row_stride_, axis_stride_;
  Dtype dtype_;
  int size_;
};

// A row of a hierarchy that is being written.
struct StoredCell {
  int16_t x, y, z;

  GEOMOPS_HD void operator=(Cell cell) { x = cell.x, y = cell.y, z = cell.z; }
};

// The cell `above` levels up that holds this one.
GEOMOPS_HD Cell ancestor(Cell cell, int above) { return {cell.x >> above, cell.y >> above, cell.z >> above}; }

GEOMOPS_HD Cell operator+(Cell a, Cell b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }

GEOMOPS_HD bool operator==(Cell a, Cell b) { return a.x == b.x && a.y == b.y && a.z == b.z; }

// The Morton code of the low `level` bits of each coordinate.
GEOMOPS_HD uint64_t wrapped_morton(Cell cell, int level) { return to_morton(cell) & ((uint64_t{1} << 3 * level) - 1); }

// The number of octal digits in `code`, which is the number of levels that it spans.
GEOMOPS_HD int count_digits(uint64_t code) {
#ifdef __CUDA_ARCH__
  return (66 - __clzll(code)) / 3;
#else
  return code ? (66 - __builtin_clzll(code)) / 3 : 0;
#endif
}

}  // namespace geomops::spc
