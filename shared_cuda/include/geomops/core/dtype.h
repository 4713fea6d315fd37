// Element types, and the step from a run-time dtype to a template argument.
#pragma once

#include <cstdint>
#include <ostream>
#include <utility>

#include "geomops/core/check.h"
#include "geomops/core/half.h"

namespace geomops {

enum class Dtype { float16, bfloat16, float32, float64, uint8, int8, int16, int32, int64, boolean, other };

// torch's names, in the order of Dtype.
inline constexpr const char* kDtypeNames[] = {"float16", "bfloat16", "float32", "float64", "uint8",
                                              "int8",    "int16",    "int32",   "int64",   "bool"};

inline int size_of(Dtype dtype) {
  constexpr int kBytes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1, 0};
  return kBytes[static_cast<int>(dtype)];
}

inline std::ostream& operator<<(std::ostream& out, Dtype dtype) {
  return out << (dtype == Dtype::other ? "an unsupported dtype" : kDtypeNames[static_cast<int>(dtype)]);
}

template <typename T>
struct Type {
  using type = T;
};

// Calls body(Type<T>{}) for the floating type T that `dtype` names. `name` is the argument to blame.
template <typename Body>
auto dispatch_floating(Dtype dtype, const char* name, Body&& body) {
  switch (dtype) {
    case Dtype::float16:
      return body(Type<Half>{});
    case Dtype::bfloat16:
      return body(Type<BFloat16>{});
    case Dtype::float32:
      return body(Type<float>{});
    case Dtype::float64:
      return body(Type<double>{});
    default:
      fail<std::invalid_argument>(name, " is ", dtype, ", expected float16, bfloat16, float32 or float64");
  }
}

// As dispatch_floating, and for int64.
template <typename Body>
auto dispatch_number(Dtype dtype, const char* name, Body&& body) {
  return dtype == Dtype::int64 ? body(Type<int64_t>{}) : dispatch_floating(dtype, name, body);
}

}  // namespace geomops
