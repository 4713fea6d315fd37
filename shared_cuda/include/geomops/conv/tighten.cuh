// The step after a plan's sort, which leaves its bands with fewer taps.
//
// The sort ranks the taps once for the whole table, but among a few hundred adjacent rows quite other taps are rare. So
// a block takes a run of sorted rows and gives up that run's rarest tap, again and again, for as long as half of the
// rows have none of the taps given up. Those rows move to the run's second half. Then it does the same to each half,
// down to half a band. On scans that spares a tenth of the products.
#pragma once

#include <climits>

#include "geomops/core/columns.h"
#include "geomops/core/warp.cuh"
#include "geomops/group/segments.h"

namespace geomops::conv {

// Successive keys stand for masks that differ in one bit. The last stands for the empty mask.
struct GrayKeys {
  uint32_t largest;

  __device__ uint32_t key_of(uint32_t mask) const {
#pragma unroll
    for (int shift = 1; shift < 32; shift *= 2) mask ^= mask >> shift;
    return largest - mask;
  }
  __device__ uint32_t mask_of(uint32_t key) const { return (largest - key) ^ (largest - key) >> 1; }
};

namespace detail {

// Halves all of a block's runs of `warps` warps at once. A slot's `group` is its mask.
struct Halving {
  static constexpr int kWarps = 16, kItems = 2, kWarpRows = kItems * kWarpSize, kRows = kWarps * kWarpRows;
  using Slots = Pack<Slot, kItems>;
  using RowSet = Pack<uint32_t, kItems>;  // a bit for each of a warp's rows

  struct Shared {
    int tallies[kWarps][kWarpSize];  // by a run's first warp and tap; zero between halvings
    int counts[kWarps];
    Slot slots[kRows];
  };

  // A run's new order: rows with a tap that was given up, rows with the tap that would have been next, and the rest.
  struct Kinds {
    RowSet heavy = {}, middle = {};

    // Among some lanes of one item: the heavy rows, and in the upper 16 bits the middle ones.
    __device__ int count(int item, uint32_t lanes) const {
      return __popc(heavy[item] & lanes) | __popc(middle[item] & lanes) << 16;
    }
  };

  Shared& shared;
  int warps;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int place_of(int item) { return warp() * kWarpRows + item * kWarpSize + lane(); }

  __device__ Slots halved(const Slots& slots) const {
    scatter(slots, classify(slots));
    __syncthreads();
    return make_pack<kItems>([&](int i) { return shared.slots[place_of(i)]; });
  }

 private:
  __device__ int first_warp() const { return warp() & -warps; }

  // Here a lane stands for a tap, and tallies the rows that have it and no tap that was given up. All of a run's warps
  // see the same tallies, and so make the same choices.
  __device__ Kinds classify(const Slots& slots) const {
    int& tally = shared.tallies[first_warp()][lane()];
    RowSet holders = make_pack<kItems>([&](int i) { return transpose_in_warp(slots[i].group); });
    int change = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) change += __popc(holders[i]);
    atomicAdd(&tally, change);
    Kinds kinds;
    for (int spare = warps * kWarpRows / 2; __syncthreads_or(spare >= 0);) {
      const int count = tally;
      __syncthreads();
      if (spare < 0) continue;
      const int rarest = least_in_warp(count > 0 ? count * kWarpSize + lane() : INT_MAX);
      spare -= rarest / kWarpSize, change = 0;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const uint32_t leaving = __shfl_sync(kAllLanes, holders[i], rarest % kWarpSize);
        spare < 0 ? kinds.middle[i] = leaving : kinds.heavy[i] |= leaving;
        change -= __popc(holders[i] & leaving), holders[i] &= ~leaving;
      }
      atomicAdd(&tally, change);
    }
    shared.tallies[warp()][lane()] = 0;
    return kinds;
  }

  // Rows of one kind keep their order, so padding stays last.
  __device__ void scatter(const Slots& slots, const Kinds& kinds) const {
    int own = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) own += kinds.count(i, kAllLanes);
    if (lane() == 0) shared.counts[warp()] = own;
    __syncthreads();
    const int other = first_warp() + lane(), counts = lane() < warps ? shared.counts[other] : 0;
    const int first = first_warp() * kWarpRows, all = sum_in_warp(counts);
    int passed = sum_in_warp(other < warp() ? counts : 0);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int before = passed + kinds.count(i, (1u << lane()) - 1), after = all - before;
      const int place = kinds.heavy[i] >> lane() & 1    ? first + (before & 0xffff)
                        : kinds.middle[i] >> lane() & 1 ? first + (all & 0xffff) + (before >> 16)
                                                        : place_of(i) + (after & 0xffff) + (after >> 16);
      shared.slots[place] = slots[i];
      passed += kinds.count(i, kAllLanes);
    }
  }
};

template <int = 0>
__global__ void __launch_bounds__(Halving::kWarps* kWarpSize) tighten_kernel(Slot* sorted, int rows, GrayKeys keys) {
  __shared__ Halving::Shared shared;
  shared.tallies[Halving::warp()][Halving::lane()] = 0;
  begin_kernel();
  sorted += blockIdx.x * Halving::kRows, rows -= blockIdx.x * Halving::kRows;
  const auto slot_at = [&](int place) { return place < rows ? sorted[place] : Slot{keys.largest, -1}; };
  Halving::Slots slots;
  int changes = 0;
#pragma unroll
  for (int i = 0; i < Halving::kItems; ++i) {
    const Slot slot = slot_at(Halving::place_of(i)), before = slot_at(max(Halving::place_of(i) - 1, 0));
    slots[i] = {keys.mask_of(slot.group), slot.row};
    changes += __syncthreads_count(slot.group != before.group);
  }
  if (changes < Halving::kRows / kWarpSize) return;  // the sort leaves so few masks well apart
#pragma unroll 1
  for (int warps = Halving::kWarps; warps > 0; warps /= 2) slots = Halving{shared, warps}.halved(slots);
#pragma unroll
  for (int i = 0; i < Halving::kItems; ++i) {
    if (Halving::place_of(i) < rows) sorted[Halving::place_of(i)].row = slots[i].row;
  }
}

}  // namespace detail

// Reorders the rows of slots that are sorted by `keys`. The keys stay behind.
inline void tighten(const Cuda& on, Slot* sorted, int rows, GrayKeys keys) {
  using detail::Halving;
  launch<detail::tighten_kernel<>>(on, {ceil_div(rows, Halving::kRows), Halving::kWarps * kWarpSize}, sorted, rows,
                                   keys);
}

}  // namespace geomops::conv
