// assign_offsets(on, count, body) lays items end to end. It calls body.place(item, the sum of body.size() over the
// items before it), and returns the whole sum, for which CUDA waits. place() must not change another item's size().
#pragma once

#include <numeric>
#include <vector>

#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>

#include "geomops/core/mailbox.cuh"
#endif

namespace geomops::spc {

#ifdef __CUDACC__

namespace detail {

constexpr int kOffsetThreads = kWarpSize * kWarpSize, kOffsetBatch = 4;

__device__ inline uint64_t sum_through_lane(uint64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += lower;
  }
  return value;
}

__device__ inline uint64_t of_last_lane(uint64_t value) { return __shfl_sync(kAllLanes, value, kWarpSize - 1); }

// Each warp owns a contiguous share and walks it twice, with a grid-wide barrier between: to add, and to place.
template <typename Body>
__global__ void __launch_bounds__(kOffsetThreads, 1)
    offsets_kernel(int count, int share, const __grid_constant__ Body body, uint64_t* block_sums, uint64_t* total) {
  __shared__ uint64_t warp_sums[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int begin = (blockIdx.x * kWarpSize + warp) * share, end = min(count, begin + share);
  const auto walk = [&](auto use) {
    for (int first = begin; first < end; first += kOffsetBatch * kWarpSize) {
      uint64_t sizes[kOffsetBatch];
#pragma unroll
      for (int i = 0; i < kOffsetBatch; ++i) {
        const int item = first + i * kWarpSize + lane;
        sizes[i] = item < end ? body.size(item) : 0;
      }
#pragma unroll
      for (int i = 0; i < kOffsetBatch; ++i) use(first + i * kWarpSize + lane, sizes[i]);
    }
  };

  uint64_t sum = 0;
  walk([&](int, uint64_t size) { sum += size; });
  sum = of_last_lane(sum_through_lane(sum));
  if (lane == 0) warp_sums[warp] = sum;
  __syncthreads();
  const uint64_t in_block = sum_through_lane(warp_sums[lane]);
  if (threadIdx.x == kWarpSize - 1) block_sums[blockIdx.x] = in_block;
  cooperative_groups::this_grid().sync();

  uint64_t before = lane < warp ? warp_sums[lane] : 0;
  for (int block = lane; block < blockIdx.x; block += kWarpSize) before += block_sums[block];
  before = of_last_lane(sum_through_lane(before));
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == kOffsetThreads - 1) *total = before + sum;
  walk([&](int item, uint64_t size) {
    const uint64_t through = sum_through_lane(size);
    if (item < end) body.place(item, before + through - size);
    before += of_last_lane(through);
  });
}

}  // namespace detail

template <typename Body>
uint64_t assign_offsets(const Cuda& on, int count, const Body& body) {
  if (count == 0) return 0;
  const int share = round_up(ceil_div(count, chip(on).multiprocessors * kWarpSize), kWarpSize);
  const int blocks = ceil_div(count, share * kWarpSize);
  const Scratch<uint64_t> block_sums(on, blocks);
  const Mailbox mailbox(on);
  launch_cooperative<detail::offsets_kernel<Body>>(on, {blocks, detail::kOffsetThreads}, count, share, body,
                                                   block_sums.data(), mailbox.address<uint64_t>());
  return *mailbox.read<uint64_t>();
}

#else

template <typename Body>
uint64_t assign_offsets(const Cpu& on, int count, const Body& body) {
  const Ranges ranges(on, count);
  std::vector<uint64_t> before(ranges.size() + 1);
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    uint64_t sum = 0;
    for (int item = ranges.begin(range); item < ranges.end(range); ++item) sum += body.size(item);
    before[range + 1] = sum;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    uint64_t offset = before[range];
    for (int item = ranges.begin(range); item < ranges.end(range); ++item) {
      const uint64_t size = body.size(item);
      body.place(item, offset);
      offset += size;
    }
  });
  return before.back();
}

#endif

}  // namespace geomops::spc
