// number_marked(on, count, body, total) numbers the items for which body.marked(item) holds. For every item it calls
// body.visit(item, is it marked, how many marked items precede it); visit() must not change what marked() reads.
// Unless `total` is null it stores there how many are marked, and on CUDA waits for the device to do so.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>

#include "geomops/core/mailbox.cuh"
#endif

namespace geomops {

#ifdef __CUDACC__

namespace detail {

constexpr int kNumberThreads = kWarpSize * kWarpSize, kNumberBatch = 4;

__device__ inline int warp_sum(int value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Each warp owns a contiguous share and walks it twice, with a grid-wide barrier between: once to count its
// marks, and once to number them by ballot.
template <typename Body>
__global__ void __launch_bounds__(kNumberThreads, 1)
    number_kernel(int count, int share, const __grid_constant__ Body body, int* block_counts, int* total) {
  __shared__ int warp_counts[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int begin = (blockIdx.x * kWarpSize + warp) * share, end = min(count, begin + share);
  const auto walk = [&](auto use) {
    for (int first = begin; first < end; first += kNumberBatch * kWarpSize) {
      bool marked[kNumberBatch];
#pragma unroll
      for (int i = 0; i < kNumberBatch; ++i) {
        const int item = first + i * kWarpSize + lane;
        marked[i] = body.marked(min(item, end - 1)) && item < end;
      }
#pragma unroll
      for (int i = 0; i < kNumberBatch; ++i) use(first + i * kWarpSize + lane, marked[i]);
    }
  };

  int mine = 0;
  walk([&](int, bool marked) { mine += marked; });
  mine = warp_sum(mine);
  if (lane == 0) warp_counts[warp] = mine;
  __syncthreads();
  const int in_block = warp_sum(warp_counts[lane]);
  if (threadIdx.x == 0) block_counts[blockIdx.x] = in_block;
  cooperative_groups::this_grid().sync();

  int before = lane < warp ? warp_counts[lane] : 0;
  for (int block = lane; block < blockIdx.x; block += kWarpSize) before += block_counts[block];
  before = warp_sum(before);
  if (total && blockIdx.x == gridDim.x - 1 && threadIdx.x == kNumberThreads - 1) *total = before + warp_counts[warp];
  walk([&](int item, bool marked) {
    const unsigned marks = __ballot_sync(kAllLanes, marked);
    if (item < end) body.visit(item, marked, before + __popc(marks & ((1u << lane) - 1)));
    before += __popc(marks);
  });
}

}  // namespace detail

template <typename Body>
void number_marked(const Cuda& on, int count, const Body& body, int* total) {
  const int share = round_up(std::max(1, ceil_div(count, chip(on).multiprocessors * kWarpSize)), kWarpSize);
  const int blocks = std::max(1, ceil_div(count, share * kWarpSize));
  const Scratch<int> block_counts(on, blocks);
  std::optional<Mailbox> mailbox;
  if (total) mailbox.emplace(on);
  launch_cooperative<detail::number_kernel<Body>>(on, {blocks, detail::kNumberThreads}, count, share, body,
                                                  block_counts.data(), total ? mailbox->address<int>() : nullptr);
  if (total) *total = *mailbox->read<int>();
}

#else

template <typename Body>
void number_marked(const Cpu& on, int count, const Body& body, int* total) {
  const Ranges ranges(on, count);
  std::vector<int> before(ranges.size() + 1);
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    int marks = 0;
    for (int item = ranges.begin(range); item < ranges.end(range); ++item) marks += body.marked(item);
    before[range + 1] = marks;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    for (int item = ranges.begin(range), number = before[range]; item < ranges.end(range); ++item) {
      const bool marked = body.marked(item);
      body.visit(item, marked, number);
      number += marked;
    }
  });
  if (total) *total = before.back();
}

#endif

}  // namespace geomops
