// Relaxed integer atomics for host and device. A result is the value from before.
#pragma once

#include <cstdint>

#include "geomops/core/macros.h"

namespace geomops::sparsetensor::atomic {

// Stores `value` if the target is negative, which here always means -1.
GEOMOPS_HD int claim(int* target, int value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(target, -1, value);
#else
  int before = __atomic_load_n(target, __ATOMIC_RELAXED);
  if (before < 0) __atomic_compare_exchange_n(target, &before, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return before;
#endif
}

GEOMOPS_HD int increment(int* target) {
#ifdef __CUDA_ARCH__
  return atomicAdd(target, 1);
#else
  return __atomic_fetch_add(target, 1, __ATOMIC_RELAXED);
#endif
}

GEOMOPS_HD void set_bits(uint64_t* target, uint64_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(reinterpret_cast<unsigned long long*>(target), bits);
#else
  if (~__atomic_load_n(target, __ATOMIC_RELAXED) & bits) __atomic_fetch_or(target, bits, __ATOMIC_RELAXED);
#endif
}

GEOMOPS_HD void lower_to(int* target, int value) {
#ifdef __CUDA_ARCH__
  if (value < __ldcg(target)) atomicMin(target, value);
#else
  int before = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (value < before &&
         !__atomic_compare_exchange_n(target, &before, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace geomops::sparsetensor::atomic
