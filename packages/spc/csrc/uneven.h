// Work whose items are long and of uneven length, and the integer atomics through which they share results.
#pragma once

#include <algorithm>

#include "geomops/core/parallel_for.h"

namespace geomops::spc {

#ifdef __CUDACC__

namespace detail {

// A block holds its registers until its slowest item is done, so blocks are small.
constexpr int kUnevenThreads = 64;

template <typename Body>
__global__ void __launch_bounds__(kUnevenThreads) uneven_kernel(int64_t count, const __grid_constant__ Body body) {
  begin_kernel();
  const int64_t item = int64_t{blockIdx.x} * kUnevenThreads + threadIdx.x;
  if (item < count) body(item);
}

}  // namespace detail

// As parallel_for.
template <typename Body>
void for_uneven(const Cuda& on, int64_t count, const Body& body) {
  launch<detail::uneven_kernel<Body>>(on, {ceil_div(count, detail::kUnevenThreads), detail::kUnevenThreads}, count,
                                      body);
}

#else

template <typename Body>
void for_uneven(const Cpu& on, int64_t count, const Body& body) {
  Ranges ranges(on, count);
  ranges.length = 256;
  for_items(on, ranges, body);
}

#endif

// Adds 1, and returns the value before.
GEOMOPS_HD uint64_t atomic_increment(uint64_t* word) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), 1);
#else
  return __atomic_fetch_add(word, 1, __ATOMIC_RELAXED);
#endif
}

// It looks first, since many items may bring the same bits to one word.
GEOMOPS_HD void atomic_or(uint32_t* word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  if (bits & ~*static_cast<volatile uint32_t*>(word)) atomicOr(word, bits);
#else
  if (bits & ~__atomic_load_n(word, __ATOMIC_RELAXED)) __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

GEOMOPS_HD void atomic_min(int64_t* word, int64_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<long long*>(word), value);
#else
  int64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (value < seen && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace geomops::spc
