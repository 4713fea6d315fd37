// Tensors and scratch space. Their memory is the framework's, reached through the functions in `host`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <ostream>

#include "geomops/core/backend.h"
#include "geomops/core/check.h"
#include "geomops/core/dtype.h"
#include "geomops/core/view.h"

namespace geomops {

constexpr int kMaxAxes = 8;

struct Shape {
  int axes = 0;
  int64_t sizes[kMaxAxes] = {};

  Shape() = default;
  Shape(std::initializer_list<int64_t> list) {
    for (const int64_t size : list) sizes[axes++] = size;
  }

  int64_t operator[](int axis) const { return sizes[axis]; }
  bool operator==(const Shape& other) const {
    return std::equal(sizes, sizes + axes, other.sizes, other.sizes + other.axes);
  }
  int64_t elements() const {
    int64_t product = 1;
    for (int axis = 0; axis < axes; ++axis) product *= sizes[axis];
    return product;
  }
  Shape with_rows(int64_t rows) const {
    Shape shape = *this;
    shape.sizes[0] = rows;
    return shape;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.axes; ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << ']';
}

struct Tensor;

// Defined by the bindings. They may be called without the interpreter's lock.
namespace host {

struct Release {
  bool is_bare_memory = false;  // or else one of the framework's objects

  void operator()(void* object) const;
};
using Owner = std::unique_ptr<void, Release>;

Tensor allocate_tensor(Device device, Dtype dtype, const Shape& shape);
Owner allocate_bytes(Device device, int64_t bytes, void** data);
// Whether the user has asked for results that repeat bit for bit.
bool is_deterministic();

}  // namespace host

// An argument borrows its memory from the caller; a result owns it. Move-only, so kernels get views.
struct Tensor {
  void* data = nullptr;
  Dtype dtype = Dtype::other;
  Device device;
  Shape shape;
  int64_t strides[kMaxAxes] = {};
  host::Owner owner;

  int64_t rows() const { return shape[0]; }
  // A vector counts as a matrix of one column, here and in the views.
  int64_t columns() const { return shape.axes > 1 ? shape[1] : 1; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  template <typename T>
  Matrix<T> matrix() const {
    return {as<T>(), strides[0], shape.axes > 1 ? strides[1] : 1};
  }
  Indices indices(const char* name) const {
    require(dtype == Dtype::int32 || dtype == Dtype::int64, name, " is ", dtype, ", expected int32 or int64");
    return {data, strides[0], shape.axes > 1 ? strides[1] : 0, dtype == Dtype::int64};
  }
};

using OptionalTensor = std::optional<Tensor>;

template <typename T>
Matrix<T> matrix_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->matrix<T>() : Matrix<T>{};
}

inline void require_axes(const Tensor& tensor, const char* name, int axes) {
  require(tensor.shape.axes == axes, name, " has shape ", tensor.shape, ", expected ", axes, " axes");
}

inline void require_like(const Tensor& tensor, const char* name, Dtype dtype, const Shape& shape) {
  require(tensor.dtype == dtype && tensor.shape == shape, name, " is ", tensor.dtype, " of shape ", tensor.shape,
          ", expected ", dtype, " of shape ", shape);
}

inline void require_contiguous(const Tensor& tensor, const char* name, Dtype dtype, const Shape& shape) {
  require_like(tensor, name, dtype, shape);
  for (int64_t axis = shape.axes - 1, stride = 1; axis >= 0 && shape.elements() > 0; stride *= shape[axis--]) {
    require(shape[axis] == 1 || tensor.strides[axis] == stride, name, " is not contiguous");
  }
}

inline const int* contiguous_ints(const Tensor& tensor, const char* name, const Shape& shape) {
  require_contiguous(tensor, name, Dtype::int32, shape);
  return tensor.as<const int>();
}

// A new contiguous tensor, not initialised.
template <typename Backend>
Tensor empty(const Backend& on, Dtype dtype, const Shape& shape) {
  return host::allocate_tensor(on.device, dtype, shape);
}

// Uninitialised space. It may go out of scope while kernels that use it are queued: the allocator reuses it
// in stream order.
template <typename T>
class Scratch {
 public:
  Scratch() = default;
  template <typename Backend>
  Scratch(const Backend& on, int64_t count) {
    if (count > 0) owner_ = host::allocate_bytes(on.device, count * int64_t{sizeof(T)}, &data_);
  }

  T* data() const { return static_cast<T*>(data_); }

 private:
  void* data_ = nullptr;
  host::Owner owner_;
};

}  // namespace geomops
