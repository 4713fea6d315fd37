// upload(on, values).data() is a copy of a short list that kernels can read.
#pragma once

#include <vector>

#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

#ifdef __CUDACC__

template <typename T>
Scratch<T> upload(const Cuda& on, const std::vector<T>& values) {
  Scratch<T> copy(on, values.size());
  check_cuda(cudaMemcpyAsync(copy.data(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, on.stream));
  return copy;
}

#else

template <typename T>
std::vector<T> upload(const Cpu&, const std::vector<T>& values) {
  return values;
}

#endif

}  // namespace geomops::sparsetensor
