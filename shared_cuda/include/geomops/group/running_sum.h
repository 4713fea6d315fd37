// running_sum(on, count, body, total) lays items end to end. body.size(item) is a bool, an int or a uint64_t, and for
// every item it calls body.visit(item, its size, the sum of the sizes before it); a visit may change only its own size.
// Unless `total` is null it stores the whole sum there, and on CUDA waits for the device to do so. A last argument may
// lend it room for a uint64_t a multiprocessor, which spares an allocation.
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

template <typename Body>
using SizeOf = decltype(std::declval<Body>().size(0));
template <typename Body>
using SumOf = decltype(+SizeOf<Body>{});

#ifdef __CUDACC__

namespace detail {

constexpr int kSumThreads = kWarpSize * kWarpSize, kSumBatch = 4;

template <typename Sum>
struct WarpSums {
  Sum before_lane, all;
};

template <typename Sum>
__device__ WarpSums<Sum> warp_sums(Sum value) {
  Sum through = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Sum lower = __shfl_up_sync(kAllLanes, through, distance);
    if (threadIdx.x % kWarpSize >= distance) through += lower;
  }
  return {through - value, __shfl_sync(kAllLanes, through, kWarpSize - 1)};
}

__device__ inline WarpSums<int> warp_sums(bool value) {
  const unsigned marks = __ballot_sync(kAllLanes, value);
  return {__popc(marks & ((1u << threadIdx.x % kWarpSize) - 1)), __popc(marks)};
}

// Each warp owns a contiguous share and walks it twice, with a grid-wide barrier between: to add it up, and to visit.
template <typename Body, typename Sum = SumOf<Body>>
__global__ void __launch_bounds__(kSumThreads, 1)
    running_sum_kernel(int count, const __grid_constant__ Body body, Sum* block_totals, Sum* total) {
  using Size = SizeOf<Body>;
  __shared__ Sum warp_totals[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Share share = share_of(count, gridDim.x * kWarpSize, blockIdx.x * kWarpSize + warp, kWarpSize);
  const int begin = share.begin, end = share.end;
  const auto walk = [&](auto use) {
    for (int first = begin; first < end; first += kSumBatch * kWarpSize) {
      Size sizes[kSumBatch];
#pragma unroll
      for (int i = 0; i < kSumBatch; ++i) {
        const int item = first + i * kWarpSize + lane;
        const Size size = body.size(min(item, end - 1));  // with no branch, so that the batch's loads overlap
        sizes[i] = item < end ? size : Size{};
      }
#pragma unroll
      for (int i = 0; i < kSumBatch; ++i) use(first + i * kWarpSize + lane, sizes[i]);
    }
  };

  Sum mine = 0;
  walk([&](int, Size size) { mine += size; });
  mine = warp_sums(mine).all;
  if (lane == 0) warp_totals[warp] = mine;
  __syncthreads();
  const Sum in_block = warp_sums(warp_totals[lane]).all;
  if (threadIdx.x == 0) block_totals[blockIdx.x] = in_block;
  cooperative_groups::this_grid().sync();

  Sum before = lane < warp ? warp_totals[lane] : 0;
  for (int block = lane; block < blockIdx.x; block += kWarpSize) before += block_totals[block];
  before = warp_sums(before).all;
  if (total && blockIdx.x == gridDim.x - 1 && threadIdx.x == kSumThreads - 1) *total = before + mine;
  walk([&](int item, Size size) {
    const WarpSums<Sum> sums = warp_sums(size);
    if (item < end) body.visit(item, size, before + sums.before_lane);
    before += sums.all;
  });
}

}  // namespace detail

template <typename Body>
void running_sum(const Cuda& on, int count, const Body& body, SumOf<Body>* total, void* spare = nullptr) {
  using Sum = SumOf<Body>;
  const int blocks = std::clamp(ceil_div(count, detail::kSumThreads), 1, chip(on).multiprocessors);
  const Scratch<Sum> own(on, spare ? 0 : blocks);
  Sum* const block_totals = spare ? static_cast<Sum*>(spare) : own.data();
  std::optional<Mailbox> mailbox;
  if (total) mailbox.emplace(on);
  launch_cooperative<detail::running_sum_kernel<Body>>(on, {blocks, detail::kSumThreads}, count, body, block_totals,
                                                       total ? mailbox->address<Sum>() : nullptr);
  if (total) *total = *mailbox->read<Sum>();
}

#else

template <typename Body>
void running_sum(const Cpu& on, int count, const Body& body, SumOf<Body>* total, void* = nullptr) {
  using Sum = SumOf<Body>;
  const Ranges ranges(on, count);
  std::vector<Sum> before(ranges.size() + 1);
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    Sum sum = 0;
    for (int item = ranges.begin(range); item < ranges.end(range); ++item) sum += body.size(item);
    before[range + 1] = sum;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  run_tasks(on, ranges.size(), [=, &before](int64_t range) {
    Sum sum = before[range];
    for (int item = ranges.begin(range); item < ranges.end(range); ++item) {
      const SizeOf<Body> size = body.size(item);
      body.visit(item, size, sum);
      sum += size;
    }
  });
  if (total) *total = before.back();
}

#endif

}  // namespace geomops
