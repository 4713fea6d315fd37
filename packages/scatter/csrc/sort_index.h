// sort_index(on, count, index, sorted) writes the slots of a raw index to `sorted`, in order of their groups.
//
// Many indices ascend already: a batch vector, sorted edges, the argument of segment_coo. Those are only copied. The
// device finds that out for itself, so the host never waits and no caller has to promise anything.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/group/sort.h"
#include "grouping.h"

namespace geomops::scatter {

#ifdef __CUDACC__

namespace detail {

// Writes the slots of a block's share of the rows. Returns whether this thread met an index below the one before it.
template <typename Block>
__device__ bool fill_share(const IndexSlots& index, Share share, Slot* slots) {
  constexpr int kInFlight = 8;
  bool descends = false;
  for (int first = share.begin + threadIdx.x; first < share.end; first += kInFlight * Block::kThreads) {
    const auto row = [&](int i) { return min(first + i * Block::kThreads, share.end - 1); };
    // Every load comes before the first check, whose branch would make it wait.
    const auto values = make_pack<kInFlight>([&](int i) { return index.index(row(i)); });
    const auto before = make_pack<kInFlight>([&](int i) { return index.index(max(row(i) - 1, 0)); });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      descends |= values[i] < before[i];
      if (first + i * Block::kThreads < share.end) slots[row(i)] = index.slot(values[i], row(i));
    }
  }
  return descends;
}

// Each block fills its share of `from` and votes. Unless one saw a descent, the passes of sort_cuda.cuh are left out.
template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    sort_index_kernel(int count, const __grid_constant__ IndexSlots index, Digits digits, Slot* from, Slot* to,
                      int* counters, int* votes) {
  static_assert(Block::kMaxBlocks <= Block::kThreads);
  extern __shared__ uint4 sort_memory[];
  const auto grid = cooperative_groups::this_grid();
  const Share share = share_of(count, gridDim.x, blockIdx.x, kWarpSize);
  const int vote = __syncthreads_or(fill_share<Block>(index, share, from));
  if (threadIdx.x == 0) votes[blockIdx.x] = vote;
  grid.sync();
  if (!__syncthreads_or(threadIdx.x < gridDim.x && votes[threadIdx.x])) {
    if (digits.passes % 2 == 1) fill_share<Block>(index, share, to);
    return;
  }
  auto& shared = *reinterpret_cast<typename Block::Shared*>(sort_memory);
  for (int pass = 0; pass < digits.passes; ++pass) {
    const Block block{shared, digits, pass, share.begin, share.end, counters};
    Slot *const source = pass % 2 ? to : from, *const target = pass % 2 ? from : to;
    block.count(source);
    grid.sync();
    block.scan();
    grid.sync();
    block.move(source, target);
    if (pass + 1 < digits.passes) grid.sync();
  }
}

}  // namespace detail

inline void sort_index(const Cuda& on, int count, const IndexSlots& index, Slot* sorted) {
  using Block = geomops::detail::SortBlock;
  if (count == 0) return;
  const Digits digits(bit_width(index.groups), Block::kMaxBits);
  const Scratch<Slot> scratch(on, count + Block::kMaxBlocks / 2 + geomops::detail::counter_slots(on));
  int* const votes = reinterpret_cast<int*>(scratch.data() + count);
  // Each pass moves the slots to the other buffer, and the last must arrive in `sorted`.
  const bool odd = digits.passes % 2 == 1;
  const int blocks = std::min({ceil_div(count, 2 * Block::kThreads), chip(on).multiprocessors, Block::kMaxBlocks});
  launch_cooperative<detail::sort_index_kernel<Block>>(on, {blocks, Block::kThreads, sizeof(Block::Shared)}, count,
                                                       index, digits, odd ? scratch.data() : sorted,
                                                       odd ? sorted : scratch.data(), votes + Block::kMaxBlocks, votes);
}

#else

inline void sort_index(const Cpu& on, int count, const IndexSlots& index, Slot* sorted) {
  int row = 1;
  while (row < count && index.index(row - 1) <= index.index(row)) ++row;
  row < count ? sort_slots(on, count, index.groups, index, sorted) : fill_slots(on, count, index, sorted);
}

#endif

}  // namespace geomops::scatter
