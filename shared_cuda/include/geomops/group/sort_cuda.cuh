// All the passes of the radix sort in one cooperative kernel.
//
// Grouping sorts 10^5 to 10^6 short keys, where cub::DeviceRadixSort is bound by its nine or so launches and by
// 8-bit digits. Here one block a multiprocessor owns a contiguous share of the slots, and a pass of up to 10 bits
// is three steps, with a grid-wide barrier after each:
//   count  the block counts the digits in its share;
//   scan   for each digit, the counts become the number in earlier blocks, and a total;
//   move   the block orders its share a tile at a time in shared memory, and writes it out in runs.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "geomops/core/launch.cuh"
#include "geomops/group/digits.h"
#include "geomops/group/segments.h"
#include "geomops/ptx/prefetch.cuh"

namespace geomops::detail {

struct SortBlock {
  static constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
  static constexpr int kMaxBits = 10, kMaxBins = 1 << kMaxBits;  // two bins a thread
  static constexpr int kItems = 14, kTile = kThreads * kItems;   // the most that fits sm_75's shared memory
  static constexpr int kBlocksPerWarp = 12, kMaxBlocks = kWarps * kBlocksPerWarp;
  static constexpr int kSlotsPerLine = 128 / sizeof(Slot);
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    union {
      int warp_sums[kWarps][kWarpSize];
      // A counter for each warp and bin; the same memory as pairs of bins, which add without carrying.
      uint16_t warp_bins[kWarps * kMaxBins];
      uint32_t warp_bin_pairs[kWarps * kMaxBins / 2];
      uint4 warp_bin_vectors[kWarps * kMaxBins / 8];
      Slot tile[kTile];
    };
    int bins[kMaxBins];
    Scan::TempStorage scan;
  };

  Shared& shared;
  Digits digits;
  int pass, begin, end;
  int* counters;  // [blocks + 1][bins]; the last row is the totals

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ int digit(Slot slot) const { return digits.of(slot.group, pass); }
  __device__ int* counters_of(int block) const { return counters + block * digits.bins(); }

  __device__ void count(const Slot* from) const {
    for (int bin = threadIdx.x; bin < digits.bins(); bin += kThreads) shared.bins[bin] = 0;
    __syncthreads();
    // Last tile first, which leaves in the cache the tiles that move() starts with.
    for (int first = begin + (end - begin - 1) / kTile * kTile + threadIdx.x; first >= begin; first -= kTile) {
      uint32_t keys[kItems];
#pragma unroll
      for (int i = 0; i < kItems; ++i) keys[i] = first + i * kThreads < end ? from[first + i * kThreads].group : 0;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (first + i * kThreads < end) atomicAdd(&shared.bins[digits.of(keys[i], pass)], 1);
      }
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < digits.bins(); bin += kThreads) counters_of(blockIdx.x)[bin] = shared.bins[bin];
  }

  // A lane takes one bin, and a warp the counts of kBlocksPerWarp blocks.
  __device__ void scan() const {
    const int blocks = gridDim.x, first = warp() * kBlocksPerWarp;
    for (int bin = blockIdx.x * kWarpSize + lane(); bin < digits.bins(); bin += blocks * kWarpSize) {
      int counts[kBlocksPerWarp], sum = 0;
#pragma unroll
      for (int i = 0; i < kBlocksPerWarp; ++i) {
        counts[i] = first + i < blocks ? counters_of(first + i)[bin] : 0;
        sum += counts[i];
      }
      __syncthreads();
      shared.warp_sums[warp()][lane()] = sum;
      __syncthreads();
      sum = 0;
      for (int earlier = 0; earlier < warp(); ++earlier) sum += shared.warp_sums[earlier][lane()];
#pragma unroll
      for (int i = 0; i < kBlocksPerWarp; ++i) {
        if (first + i < blocks) counters_of(first + i)[bin] = sum;
        sum += counts[i];
      }
      if (warp() == kWarps - 1) counters_of(blocks)[bin] = sum;
    }
  }

  __device__ void move(const Slot* from, Slot* to) const {
    int2 next = {}, total = {};  // of this thread's two bins: where their next slots go, and their sizes
    if (owns_bins()) {
      next = reinterpret_cast<const int2*>(counters_of(blockIdx.x))[threadIdx.x];
      total = reinterpret_cast<const int2*>(counters_of(gridDim.x))[threadIdx.x];
    }
    const int lower = exclusive_sum(total.x + total.y);
    next.x += lower;
    next.y += lower + total.x;
    for (int first = begin; first < end; first += kTile) {
      const int ahead = threadIdx.x * kSlotsPerLine;
      if (ahead < min(kTile, end - first - kTile)) ptx::prefetch_to_l2(from + first + kTile + ahead);
      move_tile(from + first, min(kTile, end - first), to, next);
    }
  }

 private:
  __device__ bool owns_bins() const { return 2 * threadIdx.x < digits.bins(); }

  __device__ int exclusive_sum(int value) const {
    Scan(shared.scan).ExclusiveSum(value, value);
    return value;
  }

  // For a slot's last reading, so that the cache keeps the slots being written instead.
  __device__ static Slot load_once(const Slot* slot) {
    return bit_cast<Slot>(__ldcs(reinterpret_cast<const uint2*>(slot)));
  }

  // How many slots of this digit the warp has met before this lane's.
  __device__ static int rank_in_warp(int digit, uint16_t* seen) {
    unsigned same = kAllLanes;
#pragma unroll
    for (int bit = 0; bit < kMaxBits; ++bit) {
      const bool set = digit >> bit & 1;
      const unsigned lanes_set = __ballot_sync(kAllLanes, set);
      same &= set ? lanes_set : ~lanes_set;
    }
    const int rank = seen[digit] + __popc(same & ((1u << lane()) - 1));
    __syncwarp();
    if (same >> lane() == 1) seen[digit] = rank + 1;
    __syncwarp();
    return rank;
  }

  // Turns the warps' counts into their first places in the tile, and leaves in shared.bins what to add to a
  // place in the tile to get its place in the output.
  __device__ void place_bins(int2& next) const {
    uint32_t* const pair = shared.warp_bin_pairs + threadIdx.x;
    const int stride = digits.bins() / 2;
    uint32_t sizes = 0;
    if (owns_bins()) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sizes += pair[w * stride];
    }
    const int even = sizes & 0xffff, odd = sizes >> 16, lower = exclusive_sum(even + odd);
    if (!owns_bins()) return;
    uint32_t places = lower | (lower + even) << 16;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const uint32_t counts = pair[w * stride];
      pair[w * stride] = places;
      places += counts;
    }
    shared.bins[2 * threadIdx.x] = next.x - lower;
    shared.bins[2 * threadIdx.x + 1] = next.y - lower - even;
    next.x += even;
    next.y += odd;
  }

  // Warps take consecutive parts of the tile, 32 slots at a time, which keeps equal digits in order. Padding has
  // the highest digit and comes last, so it is never written out.
  __device__ void move_tile(const Slot* from, int size, Slot* to, int2& next) const {
    const int items = ceil_div(size, kThreads);
    Slot slots[kItems];
    int places[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int at = (warp() * items + i) * kWarpSize + lane();
      slots[i] = i < items && at < size ? load_once(from + at) : Slot{0xffffffff, 0};
    }
    uint16_t* const seen = shared.warp_bins + warp() * digits.bins();
    const int vectors = digits.bins() / 8;
    for (int i = lane(); i < vectors; i += kWarpSize) shared.warp_bin_vectors[warp() * vectors + i] = {};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < items) places[i] = rank_in_warp(digit(slots[i]), seen);
    }
    __syncthreads();
    place_bins(next);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < items) places[i] += seen[digit(slots[i])];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < items) shared.tile[places[i]] = slots[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < size) to[at + shared.bins[digit(shared.tile[at])]] = shared.tile[at];
    }
    __syncthreads();
  }
};

// Unless `make` is null, each block first makes its own share of the slots.
template <typename Block, typename Make>
__global__ void __launch_bounds__(Block::kThreads, 1)
    sort_kernel(int count, Digits digits, Slot* from, Slot* to, int* counters, const __grid_constant__ Make make) {
  extern __shared__ uint4 sort_memory[];
  const auto grid = cooperative_groups::this_grid();
  const auto [begin, end] = share_of(count, gridDim.x, blockIdx.x, kWarpSize);
  if constexpr (!std::is_null_pointer_v<Make>) {
    for (int item = begin + threadIdx.x; item < end; item += Block::kThreads) from[item] = make(item);
    __syncthreads();
  }
  for (int pass = 0; pass < digits.passes; ++pass) {
    const Block block{*reinterpret_cast<typename Block::Shared*>(sort_memory), digits, pass, begin, end, counters};
    if (pass > 0) grid.sync();
    block.count(pass % 2 ? to : from);
    grid.sync();
    block.scan();
    grid.sync();
    block.move(pass % 2 ? to : from, pass % 2 ? from : to);
  }
}

inline int max_digit_bits(const Cuda&) { return SortBlock::kMaxBits; }

inline int64_t counter_slots(const Cuda&) { return (SortBlock::kMaxBlocks + 1) * SortBlock::kMaxBins / 2; }

template <typename Make = std::nullptr_t, typename Block = SortBlock>
void sort_passes(const Cuda& on, int count, Digits digits, Slot* from, Slot* to, int* counters, const Make& make = {}) {
  const int blocks = std::min({ceil_div(count, 2 * Block::kThreads), chip(on).multiprocessors, Block::kMaxBlocks});
  const Grid grid{blocks, Block::kThreads, sizeof(typename Block::Shared)};
  launch_cooperative<sort_kernel<Block, Make>>(on, grid, count, digits, from, to, counters, make);
}

}  // namespace geomops::detail
