// Relaxed atomics on integers of 32 or 64 bits, for host and device. A result is the value from before.
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/macros.h"

namespace geomops::atomic {
namespace detail {

// CUDA's own name for the type.
template <typename T>
GEOMOPS_HD auto* native(T* target) {
  using Long = std::conditional_t<std::is_signed_v<T>, long long, unsigned long long>;
  return reinterpret_cast<std::conditional_t<sizeof(T) == 8, Long, T>*>(target);
}

// Looking first spares a word that many threads want most of its queue.
template <typename T>
GEOMOPS_HD T look(T* target) {
#ifdef __CUDA_ARCH__
  return __ldcg(native(target));
#else
  return __atomic_load_n(target, __ATOMIC_RELAXED);
#endif
}

}  // namespace detail

// Stores `value` if the target is -1.
GEOMOPS_HD int claim(int* target, int value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(target, -1, value);
#else
  int before = detail::look(target);
  if (before == -1) __atomic_compare_exchange_n(target, &before, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return before;
#endif
}

template <typename T>
GEOMOPS_HD T increment(T* target) {
#ifdef __CUDA_ARCH__
  return atomicAdd(detail::native(target), 1);
#else
  return __atomic_fetch_add(target, 1, __ATOMIC_RELAXED);
#endif
}

// For bits that are probably new.
template <typename T>
GEOMOPS_HD void set_bits(T* target, std::common_type_t<T> bits) {
#ifdef __CUDA_ARCH__
  atomicOr(detail::native(target), bits);
#else
  if (bits & ~detail::look(target)) __atomic_fetch_or(target, bits, __ATOMIC_RELAXED);
#endif
}

// For bits that many threads bring.
template <typename T>
GEOMOPS_HD void set_missing_bits(T* target, std::common_type_t<T> bits) {
  if (bits & ~detail::look(target)) set_bits(target, bits);
}

template <typename T>
GEOMOPS_HD void lower_to(T* target, std::common_type_t<T> value) {
  T before = detail::look(target);
#ifdef __CUDA_ARCH__
  if (value < before) atomicMin(detail::native(target), value);
#else
  while (value < before &&
         !__atomic_compare_exchange_n(target, &before, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace geomops::atomic
