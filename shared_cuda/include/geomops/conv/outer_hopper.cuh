// The weight gradient's engine for 16-bit types on sm_90a: see outer_product.cuh. It has a warpgroup for every 64
// inputs, which reads both operands as they were copied, and leaves one stage's products running while the next gets
// ready.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/ptx/mbarrier.cuh"
#include "geomops/ptx/wgmma.cuh"

namespace geomops::conv {

template <typename T, int kInputs, int kOutputs, int kPairs>
struct HopperOuter {
  using Stage = PairStage<T, kInputs, kOutputs, kPairs, true>;
  static constexpr int kThreads = kInputs / 64 * ptx::kWarpgroupSize, kStagesInUse = 2;
  float sums[kOutputs / 8][4] = {};

  __device__ void retire() const {
#if GEOMOPS_HAS_WGMMA
    ptx::fence_shared_for_async();
    ptx::wait_for_products<1>();
#else
    __trap();
#endif
  }

  __device__ void add(Stage& stage) {
#if GEOMOPS_HAS_WGMMA
    const int group = __shfl_sync(kAllLanes, threadIdx.x / ptx::kWarpgroupSize, 0);
    const uint64_t features = ptx::describe_operand<128>(stage.panels[group], sizeof(stage.panels[0]));
    const uint64_t grad = ptx::describe_operand<128>(stage.panels[kInputs / 64], sizeof(stage.panels[0]));
    ptx::begin_products();
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 16) {
      ptx::wgmma<T, true>(sums, ptx::advance_operand(features, pair * 128), ptx::advance_operand(grad, pair * 128));
    }
    ptx::commit_products();
#endif
  }

  template <typename Store>
  __device__ void finish(const Store& store) {
#if GEOMOPS_HAS_WGMMA
    ptx::wait_for_products<0>();
    ptx::pin(sums);
    store_fragments(sums, threadIdx.x / kWarpSize * 16, 0, store);
#else
    __trap();
#endif
  }
};

}  // namespace geomops::conv
