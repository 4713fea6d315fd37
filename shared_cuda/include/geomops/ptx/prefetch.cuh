// Hints that bring global memory closer before it is loaded.
#pragma once

namespace geomops::ptx {

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace geomops::ptx
