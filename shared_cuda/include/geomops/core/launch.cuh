// Kernel launches, and what they need to know about the chip.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "geomops/core/backend.h"
#include "geomops/core/check.h"
#include "geomops/ptx/griddepcontrol.cuh"

namespace geomops {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kMaxDevices = 64;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report this error again
  const bool wrong_chip = status == cudaErrorNoKernelImageForDevice;
  fail<std::runtime_error>("CUDA error: ", cudaGetErrorString(status),
                           wrong_chip ? ". Reinstall the package with this GPU in TORCH_CUDA_ARCH_LIST" : "");
}

struct Chip {
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  int compiled_for;  // the architecture of the code that runs on it, such as 90; older PTX gives less
  int capability;    // the chip's own architecture
  bool overlaps;     // whether launch() lets kernels overlap
};

namespace detail {
template <int = 0>
__global__ void architecture_probe() {}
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
void launch_with(const Cuda& on, const Grid& grid, cudaLaunchAttribute attribute, const Args&... args) {
  if (grid.blocks == 0) return;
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
  check_cuda(cudaLaunchKernelEx(&config, kKernel, args...));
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
  detail::launch_with<kKernel>(on, grid, overlap, args...);
}

// Queues a kernel whose blocks are all resident together, so that they can wait for each other.
template <auto kKernel, typename... Args>
void launch_cooperative(const Cuda& on, const Grid& grid, const Args&... args) {
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  detail::launch_with<kKernel>(on, grid, cooperative, args...);
}

}  // namespace geomops
