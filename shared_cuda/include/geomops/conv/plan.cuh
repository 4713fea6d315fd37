// A plan is a table sorted so that rows with like neighbourhoods are adjacent. A band of 64 sorted rows then skips the
// taps that none of them has, which on scans is a half to two thirds of all products.
//
// A row's mask has a bit for each tap (past 32 taps, for each group of them). Its key is the mask read as a Gray code,
// so that adjacent keys differ in few taps, with the rarest tap as the top bit. Keys descend, which starts the
// heaviest bands first. The sort is stable, so rows with one mask keep their spatial order. Last,
// tighten.cuh regroups rows that the sort has brought close.
//
// The taps may be cut into two groups, each with a plan and a pass of its own. Half as many taps have far fewer masks:
// on LiDAR, products with zeros fall from 31% to 9%. That repays the second pass where arithmetic is the bound.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/conv/tighten.cuh"
#include "geomops/core/columns.h"
#include "geomops/group/sort.h"

namespace geomops::conv {

constexpr int kBand = 64;

struct Plan {
  static constexpr int kTile = 4 * kBand;  // rows are padded to a multiple of this, with -1
  const int* entries;  // [taps + 1][padded]: each tap's input rows, then the output rows; then each band's mask
  int first_tap, taps, padded, taps_per_bit;

  // One group's plan, among those at `all`.
  Plan(const Table& table, const int* all, int groups, int group)
      : first_tap(table.taps * int64_t{group} / groups),
        taps(table.taps * int64_t{group + 1} / groups - first_tap),
        padded(round_up(table.rows, kTile)),
        taps_per_bit(ceil_div(taps, 32)) {
    entries = all ? all + size(first_tap, table.rows, group) : nullptr;
  }

  static int64_t size(int64_t taps, int rows, int groups) {
    const int64_t padded = round_up(rows, kTile);
    return (taps + groups) * padded + groups * padded / kBand;
  }

  GEOMOPS_HD const int* inputs(int tap) const { return entries + int64_t{tap} * padded; }
  GEOMOPS_HD const int* outputs() const { return inputs(taps); }
  GEOMOPS_HD const int* masks() const { return inputs(taps + 1); }
};

// Steps through the taps of a mask.
class LiveTaps {
 public:
  int tap = 0, bit = 0;

  __device__ LiveTaps(const Plan& plan, uint32_t mask) : plan_(plan), left_(mask) {}

  // False once there is none left.
  __device__ bool next() {
    if (++tap < end_) return true;
    if (left_ == 0) return false;
    bit = __ffs(left_) - 1;
    left_ &= left_ - 1;
    tap = bit * plan_.taps_per_bit;
    end_ = min(tap + plan_.taps_per_bit, plan_.taps);
    return true;
  }

 private:
  const Plan& plan_;
  uint32_t left_;
  int end_ = 0;
};

namespace detail {

constexpr int kPlanThreads = Plan::kTile, kTapBatch = 9;

__device__ inline uint32_t mask_at(const Table& table, int taps_per_bit, int position) {
  uint32_t mask = 0, bit = 1;
  int in_bit = 0;
  for (int first = 0; first < table.taps; first += kTapBatch) {
    const auto inputs =
        make_pack<kTapBatch>([&](int i) { return first + i < table.taps ? table.neighbour(first + i, position) : -1; });
#pragma unroll
    for (int i = 0; i < kTapBatch; ++i) {
      if (inputs[i] >= 0) mask |= bit;
      if (++in_bit == taps_per_bit) in_bit = 0, bit <<= 1;
    }
  }
  return mask;
}

// A thread makes one mask. The first block instead ranks the bits, most frequent first, from an even sample of rows.
template <int = 0>
__global__ void __launch_bounds__(kPlanThreads)
    mask_kernel(Table table, int taps_per_bit, uint32_t* masks, int* ranks) {
  __shared__ int counts[kWarpSize];
  begin_kernel();
  if (blockIdx.x > 0) {
    const int position = (blockIdx.x - 1) * kPlanThreads + threadIdx.x;
    if (position < table.rows) masks[position] = mask_at(table, taps_per_bit, position);
    return;
  }
  const uint32_t sample = mask_at(table, taps_per_bit, int64_t{table.rows} * threadIdx.x / kPlanThreads);
  for (int bit = 0; bit < kWarpSize; ++bit) counts[bit] = __syncthreads_count(sample >> bit & 1);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const int bit = threadIdx.x;
  int rank = 0;
  for (int other = 0; other < kWarpSize; ++other) rank += counts[other] + (other < bit) > counts[bit];
  ranks[bit] = rank;
}

struct MakeKey {
  const uint32_t* masks;
  const int* ranks;
  GrayKeys keys;

  __device__ Slot operator()(int64_t item) const {
    const int position = static_cast<int>(item);
    uint32_t ranked = 0;
    for (uint32_t left = masks[position]; left != 0; left &= left - 1) ranked |= 1u << ranks[__ffs(left) - 1];
    return {keys.key_of(ranked), position};
  }
};

// A thread copies one column to its sorted place, and reads only the entries that its mask shows. Without
// `sorted`, columns stay where they are.
template <int = 0>
__global__ void __launch_bounds__(kPlanThreads)
    arrange_kernel(Table table, Plan plan, const uint32_t* masks, const Slot* sorted) {
  __shared__ uint32_t warp_masks[kPlanThreads / kWarpSize];
  begin_kernel();
  const int place = blockIdx.x * kPlanThreads + threadIdx.x;
  const int position = place >= table.rows ? -1 : sorted ? sorted[place].row : place;
  const uint32_t mask = position < 0 ? 0 : sorted ? masks[position] : mask_at(table, plan.taps_per_bit, position);
  const_cast<int*>(plan.outputs())[place] = position < 0 ? -1 : table.row(position);
  uint32_t bit = 1;
  int in_bit = 0;
  for (int first = 0; first < table.taps; first += kTapBatch) {
    const auto inputs = make_pack<kTapBatch>([&](int i) {
      const bool present = (mask & bit) && first + i < table.taps;
      if (++in_bit == plan.taps_per_bit) in_bit = 0, bit <<= 1;
      return present ? table.neighbour(first + i, position) : -1;
    });
#pragma unroll
    for (int i = 0; i < kTapBatch; ++i) {
      if (first + i < table.taps) const_cast<int*>(plan.inputs(first + i))[place] = inputs[i];
    }
  }
  uint32_t any = mask;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) any |= __shfl_xor_sync(kAllLanes, any, distance);
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == 0) warp_masks[warp] = any;
  __syncthreads();
  if (threadIdx.x % kBand == 0) const_cast<int*>(plan.masks())[place / kBand] = any | warp_masks[warp + 1];
}

inline void fill_plan(const Cuda& on, const Table& whole, const Plan& plan) {
  const Table table{whole.neighbours + int64_t{plan.first_tap} * whole.rows, whole.order, plan.taps, whole.rows};
  const int mask_bits = table.taps == 0 ? 0 : ceil_div(table.taps, plan.taps_per_bit);
  const GrayKeys keys{static_cast<uint32_t>((uint64_t{1} << mask_bits) - 1)};
  const int blocks = plan.padded / kPlanThreads;
  // A small layer takes as long as its fullest band, so sorting would only cost two launches.
  constexpr int64_t kFewEntries = 1 << 16;
  if (table.taps == 1 || int64_t{table.taps} * table.rows <= kFewEntries) {
    return launch<arrange_kernel<>>(on, {blocks, kPlanThreads}, table, plan, nullptr, nullptr);
  }

  const int64_t spare = spare_slots(on, table.rows);
  const Scratch<Slot> scratch(on, spare + table.rows + ceil_div(table.rows + kWarpSize, 2));
  Slot* const sorted = scratch.data() + spare;
  uint32_t* const masks = reinterpret_cast<uint32_t*>(sorted + table.rows);
  int* const ranks = reinterpret_cast<int*>(masks + table.rows);
  launch<mask_kernel<>>(on, {blocks + 1, kPlanThreads}, table, plan.taps_per_bit, masks, ranks);
  sort_slots(on, table.rows, keys.largest, MakeKey{masks, ranks, keys}, sorted, scratch.data());
  // Few taps have few masks, which the sort keeps apart. Very many belong to a stem, whose plan serves a single layer.
  constexpr int kFewTaps = 16;
  const bool fills_chip = table.rows / kBand > chip(on).multiprocessors;
  if (fills_chip && table.taps > kFewTaps && plan.taps_per_bit == 1) tighten(on, sorted, table.rows, keys);
  launch<arrange_kernel<>>(on, {blocks, kPlanThreads}, table, plan, masks, sorted);
}

}  // namespace detail

// Fills Plan::size() entries.
inline void make_plan(const Cuda& on, const Table& table, int groups, int* entries) {
  for (int group = 0; group < groups && table.rows > 0; ++group) {
    detail::fill_plan(on, table, Plan(table, entries, groups, group));
  }
}

// The plans of all of a table's groups of taps.
struct Plans {
  const int* entries = nullptr;
  int groups = 0;
};

}  // namespace geomops::conv
