// parallel_for(on, count, body) calls body(item) for every item below `count`, in no particular order.
// for_uneven is the same for items that are long and of uneven length.
// zero(on, data, count) clears an array.
#pragma once

#include <cstdint>
#include <cstring>

#include "geomops/core/backend.h"
#include "geomops/core/math.h"

#ifdef __CUDACC__
#include "geomops/core/launch.cuh"
#else
#include "geomops/core/threads.h"
#endif

namespace geomops {

#ifdef __CUDACC__

namespace detail {

// A block holds its registers until its slowest item is done, so uneven items get small blocks.
constexpr int kForThreads = 256, kUnevenThreads = 64;

template <int kThreads, typename Body>
__global__ void __launch_bounds__(kThreads) for_kernel(int64_t count, const __grid_constant__ Body body) {
  begin_kernel();
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < count) body(item);
}

template <int kThreads, typename Body>
void launch_for(const Cuda& on, int64_t count, const Body& body) {
  launch<for_kernel<kThreads, Body>>(on, {ceil_div(count, kThreads), kThreads}, count, body);
}

}  // namespace detail

template <typename Body>
void parallel_for(const Cuda& on, int64_t count, const Body& body) {
  detail::launch_for<detail::kForThreads>(on, count, body);
}

template <typename Body>
void for_uneven(const Cuda& on, int64_t count, const Body& body) {
  detail::launch_for<detail::kUnevenThreads>(on, count, body);
}

template <typename T>
void zero(const Cuda& on, T* data, int64_t count) {
  if (count > 0) check_cuda(cudaMemsetAsync(data, 0, count * sizeof(T), on.stream));
}

#else

template <typename Body>
void parallel_for(const Cpu& on, int64_t count, const Body& body) {
  for_items(on, Ranges(on, count), body);
}

template <typename Body>
void for_uneven(const Cpu& on, int64_t count, const Body& body) {
  Ranges ranges(on, count);
  ranges.length = 256;
  for_items(on, ranges, body);
}

template <typename T>
void zero(const Cpu& on, T* data, int64_t count) {
  const Ranges ranges(on, count);
  run_tasks(on, ranges.size(), [=](int64_t range) {
    memset(data + ranges.begin(range), 0, (ranges.end(range) - ranges.begin(range)) * sizeof(T));
  });
}

#endif

}  // namespace geomops
