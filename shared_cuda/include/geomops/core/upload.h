// upload(on, values) is a copy of a short list that kernels can read.
#pragma once

#include <algorithm>
#include <vector>

#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

namespace geomops {
namespace detail {

template <typename T>
struct Parcel {
  static constexpr int kCapacity = 2048 / sizeof(T);
  T values[kCapacity];
  T* target;

  GEOMOPS_HD void operator()(int64_t i) const { target[i] = values[i]; }
};

}  // namespace detail

// The values travel as kernel arguments, which unlike a copy from the host never waits and can be captured.
template <typename Backend, typename T>
Scratch<T> upload(const Backend& on, const std::vector<T>& values) {
  Scratch<T> copy(on, values.size());
  for (size_t first = 0; first < values.size(); first += detail::Parcel<T>::kCapacity) {
    const size_t count = std::min<size_t>(detail::Parcel<T>::kCapacity, values.size() - first);
    detail::Parcel<T> parcel{{}, copy.data() + first};
    std::copy_n(values.begin() + first, count, parcel.values);
    parallel_for(on, count, parcel);
  }
  return copy;
}

}  // namespace geomops
