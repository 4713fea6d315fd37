// running_sum(on, count, body, sums) calls body.visit(item, the sum of body.size() over the items before it). An
// item's visit may change only its own size. `sums` is scratch space for kRunningSumBlocks ints.
#pragma once

#include "geomops/core/parallel_for.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>
#endif

namespace geomops::sparsetensor {

constexpr int kRunningSumBlocks = 256;

#ifdef __CUDACC__

constexpr int kRunningSumThreads = 1024;

// Each block owns a contiguous share and walks it twice, with a grid-wide barrier between: once to add it up, and
// once to visit it.
template <typename Body>
__global__ void __launch_bounds__(kRunningSumThreads, 1)
    running_sum_kernel(int count, int share, const __grid_constant__ Body body, int* sums) {
  using Scan = cub::BlockScan<int, kRunningSumThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const auto scan = [](int value, int& total) {
    __syncthreads();
    Scan(storage).ExclusiveSum(value, value, total);
    return value;
  };
  const int begin = blockIdx.x * share, end = begin + min(share, count - begin);
  int mine = 0, total, before;
  for (int item = begin + threadIdx.x; item < end; item += kRunningSumThreads) mine += body.size(item);
  scan(mine, total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
  cooperative_groups::this_grid().sync();

  scan(threadIdx.x < blockIdx.x ? sums[threadIdx.x] : 0, before);
  for (int first = begin; first < end; first += kRunningSumThreads, before += total) {
    const int item = first + threadIdx.x, in_tile = scan(item < end ? body.size(item) : 0, total);
    if (item < end) body.visit(item, before + in_tile);
  }
}

template <typename Body>
void running_sum(const Cuda& on, int count, const Body& body, int* sums) {
  const int most_blocks = std::min(chip(on).multiprocessors, kRunningSumBlocks);
  const int share = std::max(kRunningSumThreads / 4, ceil_div(count, most_blocks));
  launch_cooperative<running_sum_kernel<Body>>(on, {ceil_div(count, share), kRunningSumThreads}, count, share, body,
                                               sums);
}

#else

template <typename Body>
void running_sum(const Cpu&, int count, const Body& body, int*) {
  for (int item = 0, before = 0; item < count; ++item) {
    const int size = body.size(item);
    body.visit(item, before);
    before += size;
  }
}

#endif

}  // namespace geomops::sparsetensor
