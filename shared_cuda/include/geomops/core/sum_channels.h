// sum_channels(on, items, channels, body) works out a few sums over the channels for each item, in a fixed order.
// body.part(item, first, step) returns a Pack of the sums over every step-th channel, and body.store(item, sums) takes
// the totals.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"

namespace geomops {

#ifdef __CUDACC__

namespace detail {

constexpr int kChannelThreads = 256;

// An item is shared by blockDim.x neighbouring lanes of a warp, a power of two, which add their parts by shuffles.
template <typename Body>
__global__ void __launch_bounds__(kChannelThreads) sum_channels_kernel(int items, const __grid_constant__ Body body) {
  using Sums = decltype(body.part(0, 0, 1));
  begin_kernel();
  const int lanes = blockDim.x, item = blockIdx.x * blockDim.y + threadIdx.y;
  Sums sums = item < items ? body.part(item, threadIdx.x, lanes) : Sums{};
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (auto& sum : sums.values) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (item < items && threadIdx.x == 0) body.store(item, sums);
}

}  // namespace detail

template <typename Body>
void sum_channels(const Cuda& on, int items, int channels, const Body& body) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes * 4 < channels) lanes *= 2;
  const int per_block = detail::kChannelThreads / lanes;
  launch<detail::sum_channels_kernel<Body>>(on, {ceil_div(items, per_block), dim3(lanes, per_block)}, items, body);
}

#else

template <typename Body>
void sum_channels(const Cpu& on, int items, int channels, const Body& body) {
  for_items(on, Ranges(on, items, channels), [=](int64_t item) { body.store(item, body.part(item, 0, 1)); });
}

#endif

}  // namespace geomops
