// A running total of weight(item), in two steps, so that results can be allocated between them.
//
// The items are cut into shares, and the constructor adds up each. total() waits for the device. visit(body) calls
// body(item, its weight, the weight of all before it) for every item, and must not change what weight() reads.
#pragma once

#include <numeric>

#include "geomops/core/fold.h"
#include "geomops/core/tensor.h"

#ifdef __CUDACC__
#include <cub/block/block_scan.cuh>
#endif

namespace geomops::spc {
namespace tally {

constexpr int kMaxShares = 1024, kThreads = 256;

struct Shares {
  int64_t items, length;
  int64_t* totals;

  int64_t size() const { return ceil_div(items, length); }
  GEOMOPS_HD int64_t begin(int64_t share) const { return share * length; }
  GEOMOPS_HD int64_t end(int64_t share) const { return std::min(items, begin(share + 1)); }
};

struct Total {
  int64_t value;

  GEOMOPS_HD static Total identity() { return {0}; }
  GEOMOPS_HD static Total merge(Total a, Total b) { return {a.value + b.value}; }
};

struct ReadTotal {
  const int64_t* totals;

  GEOMOPS_HD Total operator()(int64_t share) const { return {totals[share]}; }
};

#ifdef __CUDACC__

// In both kernels a block takes a share, and its threads consecutive items.
template <typename Weight>
__global__ void __launch_bounds__(kThreads) add_kernel(Shares shares, const __grid_constant__ Weight weight) {
  using Reduce = cub::BlockReduce<int64_t, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  begin_kernel();
  int64_t total = 0;
  for (int64_t item = shares.begin(blockIdx.x) + threadIdx.x; item < shares.end(blockIdx.x); item += kThreads) {
    total += weight(item);
  }
  total = Reduce(storage).Sum(total);
  if (threadIdx.x == 0) shares.totals[blockIdx.x] = total;
}

template <typename Weight, typename Body>
__global__ void __launch_bounds__(kThreads)
    visit_kernel(Shares shares, const __grid_constant__ Weight weight, const __grid_constant__ Body body) {
  using WideScan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename WideScan::TempStorage wide_storage;
  __shared__ typename Scan::TempStorage storage;
  begin_kernel();
  int64_t part = 0, before;
  for (int share = threadIdx.x; share < blockIdx.x; share += kThreads) part += shares.totals[share];
  WideScan(wide_storage).ExclusiveSum(part, part, before);
  const int64_t end = shares.end(blockIdx.x);
  for (int64_t first = shares.begin(blockIdx.x); first < end; first += kThreads) {
    const int64_t item = first + threadIdx.x;
    const int mine = item < end ? weight(item) : 0;
    int earlier, all;
    Scan(storage).ExclusiveSum(mine, earlier, all);
    if (item < end) body(item, mine, before + earlier);
    before += all;
    __syncthreads();
  }
}

inline int64_t share_length(const Cuda&, int64_t items) { return round_up(items / kMaxShares + 1, kThreads); }

template <typename Weight>
void add(const Cuda& on, const Shares& shares, const Weight& weight) {
  launch<add_kernel<Weight>>(on, {shares.size(), kThreads}, shares, weight);
}

template <typename Weight, typename Body>
void visit(const Cuda& on, const Shares& shares, const Weight& weight, const Body& body) {
  launch<visit_kernel<Weight, Body>>(on, {shares.size(), kThreads}, shares, weight, body);
}

#else

inline int64_t share_length(const Cpu& on, int64_t items) { return Ranges(on, items).length; }

template <typename Weight>
void add(const Cpu& on, const Shares& shares, const Weight& weight) {
  run_tasks(on, shares.size(), [=](int64_t share) {
    int64_t total = 0;
    for (int64_t item = shares.begin(share); item < shares.end(share); ++item) total += weight(item);
    shares.totals[share] = total;
  });
}

template <typename Weight, typename Body>
void visit(const Cpu& on, const Shares& shares, const Weight& weight, const Body& body) {
  run_tasks(on, shares.size(), [=](int64_t share) {
    int64_t before = std::accumulate(shares.totals, shares.totals + share, int64_t{0});
    for (int64_t item = shares.begin(share); item < shares.end(share); ++item) {
      const int mine = weight(item);
      body(item, mine, before);
      before += mine;
    }
  });
}

#endif

}  // namespace tally

template <typename On, typename Weight>
class Tally {
 public:
  Tally(const On& on, int64_t items, const Weight& weight)
      : on_(on), weight_(weight), shares_{items, tally::share_length(on, items), nullptr}, totals_(on, shares_.size()) {
    shares_.totals = totals_.data();
    tally::add(on, shares_, weight);
  }

  int64_t total() const { return fold(on_, shares_.size(), tally::ReadTotal{shares_.totals}).value; }

  template <typename Body>
  void visit(const Body& body) const {
    tally::visit(on_, shares_, weight_, body);
  }

 private:
  On on_;
  Weight weight_;
  tally::Shares shares_;
  Scratch<int64_t> totals_;
};

}  // namespace geomops::spc
