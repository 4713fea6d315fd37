// A barrier in shared memory that counts arrivals and bytes, phase after phase (sm_90 and later).
#pragma once

#include <cstdint>

namespace geomops::ptx {

class Barrier {
 public:
  // Other threads may use it after a __syncthreads(), and bulk copies after fence_shared_for_async() as well.
  __device__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives once this thread's earlier copy_async() calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Holds the phase open until the copy engine has brought `bytes`, a multiple of 16, to shared memory. The thread must
  // still have to arrive.
  __device__ void add_bulk_copy(void* target, const void* source, int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    start_bulk_copy(target, source, bytes);
  }

  // The same, and arrives.
  __device__ void arrive_with_bulk_copy(void* target, const void* source, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    start_bulk_copy(target, source, bytes);
  }

  // Returns once the phase of this parity is over. For a new barrier, that holds for parity 1.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(
            address()),
        "r"(parity)
        : "memory");
  }

 private:
  __device__ uint32_t address() const { return __cvta_generic_to_shared(&state_); }

  __device__ void start_bulk_copy(void* target, const void* source, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     uint32_t(__cvta_generic_to_shared(target))),
                 "l"(source), "r"(bytes), "r"(address())
                 : "memory");
  }

  uint64_t state_;
};

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
__device__ __forceinline__ void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace geomops::ptx
