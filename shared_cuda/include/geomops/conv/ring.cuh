// A ring of slots in shared memory, which some warps fill and others empty (sm_90 and later).
#pragma once

#include "geomops/ptx/mbarrier.cuh"

namespace geomops::conv {

template <int kSlots>
struct RingBarriers {
  ptx::Barrier filled[kSlots], emptied[kSlots];
};

// One thread's place in a ring.
template <int kSlots>
class RingCursor {
 public:
  int slot = 0;

  __device__ explicit RingCursor(RingBarriers<kSlots>& barriers) : barriers_(barriers) {}

  __device__ ptx::Barrier& filled() const { return barriers_.filled[slot]; }
  __device__ void wait_until_filled() const { filled().wait(lap_); }
  __device__ void wait_until_emptied() const { barriers_.emptied[slot].wait(lap_ ^ 1); }
  // For barriers of the caller's own, which complete once a lap too.
  __device__ void wait_for(ptx::Barrier (&barriers)[kSlots]) const { barriers[slot].wait(lap_); }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap_ ^= 1;
  }
  // Moves on from a slot, and arrives for it if this thread is one that its barrier counts.
  __device__ void release(bool counted = true) {
    if (counted) barriers_.emptied[slot].arrive();
    advance();
  }

 private:
  RingBarriers<kSlots>& barriers_;
  uint32_t lap_ = 0;
};

}  // namespace geomops::conv
