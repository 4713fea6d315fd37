// A barrier for part of a block.
#pragma once

namespace geomops::ptx {

// __syncthreads() among a block's first kThreads, which are whole warps.
template <int kThreads>
__device__ __forceinline__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace geomops::ptx
