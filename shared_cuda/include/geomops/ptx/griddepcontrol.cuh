// Programmatic dependent launch (sm_90 and later): a kernel's blocks may start while the kernel before it on
// the stream drains, which hides the gap between them. On older chips both functions do nothing.
#pragma once

namespace geomops::ptx {

// Returns once the kernel before this one has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block of this one has called this or exited.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace geomops::ptx
