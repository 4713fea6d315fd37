// Loads from global memory that C++ cannot ask for.
#pragma once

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

}  // namespace geomops::ptx
