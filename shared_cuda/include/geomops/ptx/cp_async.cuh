// Copies from global to shared memory that bypass registers and run in the background (sm_80 and later).
// On older chips a copy is done when it returns, so the same pipeline is still right.
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/half.h"
#include "geomops/ptx/ld.cuh"

namespace geomops::ptx {

// Copies 4, 8 or 16 aligned bytes. Unless `valid`, it writes zeros and `source` may point anywhere.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* target, const void* source, bool valid) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
#if __CUDA_ARCH__ >= 800
  const uint32_t shared = __cvta_generic_to_shared(target);
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(shared),
        "l"(source), "r"(int{valid}));
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, skip; }" ::"r"(shared),
        "l"(source), "r"(int{valid}), "n"(kBytes));
  }
#else
  using Bytes = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t> >;
  *static_cast<Bytes*>(target) = valid ? *static_cast<const Bytes*>(source) : Bytes{};
#endif
}

// Fills kFloats (1 or 4) aligned floats from as many values of T, or with zeros. bfloat16 goes through registers, and
// so is only for chips whose copies all do.
template <int kFloats, typename T>
__device__ __forceinline__ void copy_as_floats(void* target, const T* source, bool valid) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, BFloat16>);
  if constexpr (std::is_same_v<T, float>) {
    copy_async<4 * kFloats>(target, source, valid);
  } else if constexpr (kFloats == 1) {
    *static_cast<uint32_t*>(target) = load_or_zero(&source->bits, valid) << 16;
  } else {
    static_assert(kFloats == 4);
    const uint2 pairs = load_or_zero(reinterpret_cast<const uint2*>(source), valid);
    *static_cast<uint4*>(target) = {pairs.x << 16, pairs.x & 0xffff0000, pairs.y << 16, pairs.y & 0xffff0000};
  }
}

// Closes a group: this thread's copies since the last one. It may be empty.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns once all but this thread's newest `kPending` groups have landed. Other threads see them after a barrier.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace geomops::ptx
