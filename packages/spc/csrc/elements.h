// for_elements(on, rows, channels, body) calls body(row, channel) for every element of a matrix. A last argument says
// about how many elements one call visits, if more than one.
#pragma once

#include <algorithm>

#include "geomops/core/parallel_for.h"

namespace geomops::spc {

#ifdef __CUDACC__

namespace detail {

constexpr int kElementThreads = 256;

// x runs along a row and y down the rows, so consecutive threads have consecutive elements and nothing is divided.
template <typename Body>
__global__ void __launch_bounds__(kElementThreads)
    elements_kernel(int rows, int channels, const __grid_constant__ Body body) {
  begin_kernel();
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
#pragma unroll 1
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) body(row, channel);
}

}  // namespace detail

template <typename Body>
void for_elements(const Cuda& on, int rows, int channels, const Body& body, int = 1) {
  if (channels == 0) return;
  const int across = std::min(channels, detail::kElementThreads), down = detail::kElementThreads / across;
  launch<detail::elements_kernel<Body>>(on, {ceil_div(rows, down), dim3(across, down)}, rows, channels, body);
}

#else

template <typename Body>
void for_elements(const Cpu& on, int rows, int channels, const Body& body, int cost = 1) {
  for_items(on, Ranges(on, rows, int64_t{channels} * cost), [=](int64_t row) {
    for (int channel = 0; channel < channels; ++channel) body(int(row), channel);
  });
}

#endif

}  // namespace geomops::spc
