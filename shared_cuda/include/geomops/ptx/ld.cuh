// Loads from global memory that C++ cannot ask for.
#pragma once

#include <cstdint>

namespace geomops::ptx {

// One predicated instruction, where a conditional expression may become a branch. Unless `valid`, the address may be
// anything.
__device__ __forceinline__ uint4 load_or_zero(const uint4* address, bool valid) {
  uint4 value = {};
  asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %5, 0; @valid ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(address), "r"(int{valid}));
  return value;
}

__device__ __forceinline__ uint2 load_or_zero(const uint2* address, bool valid) {
  uint2 value = {};
  asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %3, 0; @valid ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(value.x), "+r"(value.y)
               : "l"(address), "r"(int{valid}));
  return value;
}

__device__ __forceinline__ uint32_t load_or_zero(const uint32_t* address, bool valid) {
  uint32_t value = 0;
  asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %2, 0; @valid ld.global.u32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int{valid}));
  return value;
}

// Into the low half of a word.
__device__ __forceinline__ uint32_t load_or_zero(const uint16_t* address, bool valid) {
  uint32_t value = 0;
  asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %2, 0; @valid ld.global.u16 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int{valid}));
  return value;
}

}  // namespace geomops::ptx
