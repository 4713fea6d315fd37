// Kernel launches, and what they need to know about the chip.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "geomops/core/backend.h"
#include "geomops/core/check.h"
#include "geomops/core/green_context.h"
#include "geomops/ptx/griddepcontrol.cuh"

namespace geomops {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kMaxDevices = 64;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report this error again
  const char* const cure =
      status == cudaErrorNoKernelImageForDevice  ? ". Reinstall the package with this GPU in TORCH_CUDA_ARCH_LIST"
      : status == cudaErrorUnsupportedPtxVersion ? ". The driver is older than the nvcc that built this package: "
                                                   "update it, or reinstall the package with this "
                                                   "GPU in TORCH_CUDA_ARCH_LIST"
                                                 : "";
  fail<std::runtime_error>("CUDA error: ", cudaGetErrorString(status), cure);
}

// Whether this build has code for an architecture, such as 75. Kernels for that one alone are otherwise left out.
constexpr bool is_built_for(int architecture) {
  for (const int each : {__CUDA_ARCH_LIST__}) {
    if (each == 10 * architecture) return true;
  }
  return false;
}

struct Chip {
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  int compiled_for;  // the architecture of the code that runs on it, such as 90; older PTX gives less
  int capability;    // the chip's own architecture
  bool has_wgmma;    // whether that code is sm_90a's. PTX never is, even on that chip
  bool overlaps;     // whether launch() lets kernels overlap
};

namespace detail {
// The host reads which code the driver chose from this kernel's attributes, its bound included.
template <int = 0>
__global__ void __launch_bounds__(kWarpSize << GEOMOPS_HAS_WGMMA) architecture_probe() {}
}  // namespace detail

inline const Chip& chip(const Cuda& on) {
  static Chip chips[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  const int index = on.device.cuda_index;
  require(index < kMaxDevices, "the device is ", on.device, ", expected an index below ", kMaxDevices);
  if (!known[index].load(std::memory_order_acquire)) {
    Chip found;
    cudaFuncAttributes probe;
    check_cuda(cudaDeviceGetAttribute(&found.multiprocessors, cudaDevAttrMultiProcessorCount, index));
    check_cuda(cudaDeviceGetAttribute(&found.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
    check_cuda(cudaFuncGetAttributes(&probe, detail::architecture_probe<>));
    found.compiled_for = probe.ptxVersion;
    found.capability = probe.binaryVersion;
    found.has_wgmma = probe.maxThreadsPerBlock == 2 * kWarpSize;
    int driver;
    check_cuda(cudaDriverGetVersion(&driver));
    // Before CUDA 12.3, a graph cannot capture such launches.
    found.overlaps = found.compiled_for >= 90 && std::min(driver, CUDART_VERSION) >= 12030;
    const std::lock_guard lock(mutex);
    if (!known[index]) chips[index] = found;
    known[index].store(true, std::memory_order_release);
  }
  return chips[index];
}

// Every kernel started by launch() calls this, or at least the wait, before it touches memory.
__device__ __forceinline__ void begin_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::admit_next_kernel();
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
};

namespace detail {

template <auto kKernel, typename... Args>
cudaError_t launch_with(const Cuda& on, const Grid& grid, cudaLaunchAttribute attribute, const Args&... args) {
  if (grid.blocks == 0) return cudaSuccess;
  require(grid.blocks <= INT32_MAX, "the input needs ", grid.blocks, " blocks, more than one launch can have");
  static std::atomic<bool> enlarged[kMaxDevices];
  if (grid.shared_bytes > 32 << 10 && !enlarged[on.device.cuda_index]) {
    cudaFuncAttributes kernel;
    check_cuda(cudaFuncGetAttributes(&kernel, kKernel));
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    chip(on).shared_bytes - static_cast<int>(kernel.sharedSizeBytes)));
    enlarged[on.device.cuda_index] = true;
  }
  const cudaLaunchConfig_t config{dim3(grid.blocks), grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  on.stream,         &attribute,   1};
  return cudaLaunchKernelEx(&config, kKernel, args...);
}

}  // namespace detail

// Queues a kernel that may overlap the end of the one before it: see begin_kernel().
template <auto kKernel, typename... Args>
void launch(const Cuda& on, const Grid& grid, const Args&... args) {
  cudaLaunchAttribute overlap{};
  if (chip(on).overlaps) {
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  check_cuda(detail::launch_with<kKernel>(on, grid, overlap, args...));
}

// Queues a kernel whose blocks are all resident together, so that they can wait for each other. It gets fewer than
// `grid.blocks` where a process has only part of the chip, which the device's attributes need not show. A launch that
// is too large is usually refused, but one that is captured in a green context would hang when it is replayed.
template <auto kKernel, typename... Args>
void launch_cooperative(const Cuda& on, Grid grid, const Args&... args) {
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  if (const auto most = green_multiprocessors(on)) grid.blocks = std::min<int64_t>(grid.blocks, *most);
  cudaError_t status = detail::launch_with<kKernel>(on, grid, cooperative, args...);
  while (status == cudaErrorCooperativeLaunchTooLarge && grid.blocks > 1) {
    cudaGetLastError();
    grid.blocks /= 2;
    status = detail::launch_with<kKernel>(on, grid, cooperative, args...);
  }
  check_cuda(status);
}

}  // namespace geomops
