// The (input row, output row) pairs of one tap over a range of positions, compacted as a block needs them. So the
// weight gradient multiplies no zeros, yet no list of pairs is ever built or stored.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/columns.h"
#include "geomops/core/launch.cuh"
#include "geomops/ptx/bar.cuh"
#include "geomops/ptx/prefetch.cuh"

namespace geomops::conv {

struct TapRange {
  Table table;
  int tap, begin, end;
  bool swapped;  // whether a pair has its output row first
};

// The first kThreads of a block call every function together, and take up to kTake pairs at a time.
template <int kThreads, int kTake>
class PairStream {
 public:
  static constexpr int kWarps = kThreads / kWarpSize, kCapacity = kThreads < 128 ? 256 : 1024;
  static constexpr int kScan = (kCapacity - kTake) / kThreads, kBatch = kScan * kThreads;

  struct Shared {
    int2 pairs[kCapacity];
    int counts[kWarps];
  };

  __device__ PairStream(Shared& shared, const TapRange& range)
      : shared_(shared),
        inputs_(range.table.neighbours + int64_t{range.tap} * range.table.rows),
        order_(range.table.order),
        next_(range.begin),
        end_(range.end),
        swapped_(range.swapped) {
    fetch();
  }

  // Moves on to the next pairs, and returns how many there are: kTake, until they run out.
  __device__ int take() {
    head_ += taken_;
    while (tail_ - head_ < kTake && next_ < end_) compact();
    return taken_ = min(kTake, tail_ - head_);
  }

  __device__ int2 operator[](int pair) const { return shared_.pairs[(head_ + pair) & (kCapacity - 1)]; }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }

  // The next batch waits in registers, and the one after it in the L2 cache.
  __device__ void fetch() {
    const int first = next_ + warp() * kScan * kWarpSize + lane();
#pragma unroll
    for (int i = 0; i < kScan; ++i) {
      const int position = first + i * kWarpSize;
      fetched_[i].x = position < end_ ? __ldcs(inputs_ + position) : -1;
      fetched_[i].y = position < end_ && order_ ? order_[position] : position;
    }
    const int ahead = next_ + kBatch + threadIdx.x * kWarpSize;
    if (threadIdx.x < kBatch / kWarpSize && ahead < end_) ptx::prefetch_to_l2(inputs_ + ahead);
  }

  __device__ void compact() {
    const auto present = make_pack<kScan>([&](int i) { return __ballot_sync(kAllLanes, fetched_[i].x >= 0); });
    int count = 0;
#pragma unroll
    for (int i = 0; i < kScan; ++i) count += __popc(present[i]);
    if (lane() == 0) shared_.counts[warp()] = count;
    ptx::sync_first_threads<kThreads>();
    int place = tail_;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      place += other < warp() ? shared_.counts[other] : 0;
      tail_ += shared_.counts[other];
    }
#pragma unroll
    for (int i = 0; i < kScan; ++i) {
      const int mine = place + __popc(present[i] & ((1u << lane()) - 1));
      const int2 pair = fetched_[i];
      if (pair.x >= 0) shared_.pairs[mine & (kCapacity - 1)] = swapped_ ? int2{pair.y, pair.x} : pair;
      place += __popc(present[i]);
    }
    next_ += kBatch;
    fetch();
    ptx::sync_first_threads<kThreads>();
  }

  Shared& shared_;
  const int *inputs_, *order_;
  int next_, end_, head_ = 0, tail_ = 0, taken_ = 0;
  bool swapped_;
  int2 fetched_[kScan];
};

}  // namespace geomops::conv
