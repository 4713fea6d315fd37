// The weight gradient of 16-bit types on sm_90a. Its cost is the gather, so that has a warpgroup of its own, which no
// product ever holds up:
//
//   gatherers    The first warpgroup streams a tap's pairs, and copies both rows of each into a ring of stages.
//   multipliers  The second. wgmma reads both operands as they were copied, across their lines, 64 inputs at a time.
//
// Two blocks share a multiprocessor, so that one gathers while the other starts or stores.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/conv/ring.cuh"
#include "geomops/ptx/setmaxnreg.cuh"

namespace geomops::conv {

// kInputs by kOutputs, with kPairs to a stage.
template <typename T, int kInputs_, int kOutputs_, int kPairs>
struct HalvesBlock {
  using Operand = T;
  static constexpr int kInputs = kInputs_, kOutputs = kOutputs_, kBlocks = 2, kStages = 3;
  static constexpr int kGatherers = ptx::kWarpgroupSize, kMultipliers = ptx::kWarpgroupSize;
  static constexpr int kThreads = kGatherers + kMultipliers;
  using Stage = PairStage<T, kInputs, round_up(kOutputs, 64), kPairs, true>;
  using Pairs = PairStream<kGatherers, kPairs>;

  Stage stages[kStages];
  typename Pairs::Shared listed;
  RingBarriers<kStages> barriers;
  bool is_past_the_end[kStages];

  template <typename Source, typename Store>
  __device__ __forceinline__ void run(const TapRange& range, const Source& features, const Source& grad,
                                      const Store& store) {
#if GEOMOPS_HAS_WGMMA
    if (threadIdx.x < kStages) {
      barriers.filled[threadIdx.x].initialise(kGatherers + 1);
      barriers.emptied[threadIdx.x].initialise(kMultipliers);
    }
    __syncthreads();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) - kGatherers / kWarpSize;
    if (warp < 0) {
      if constexpr (kPanels > 1) ptx::shrink_registers_to<kRegisters - kLent>();
      gather(Pairs(listed, range), features, grad);
    } else {
      if constexpr (kPanels > 1) ptx::grow_registers_to<kRegisters + kLent>();
      multiply(warp, store);
    }
#else
    __trap();
#endif
  }

 private:
  // A thread starts with kRegisters, which two panels' sums would fill.
  static constexpr int kPanels = kInputs / 64, kRegisters = 128, kLent = 48;

  template <typename Source>
  __device__ void gather(Pairs pairs, const Source& features, Source grad) {
    grad.granules = min(grad.granules, kOutputs / kPerGranule<T>);
    for (RingCursor ring(barriers);; ring.advance()) {
      const int count = pairs.take();
      ring.wait_until_emptied();
      if (count > 0) copy_pairs<kGatherers>(stages[ring.slot], pairs, count, features, grad);
      ring.filled().arrive_after_copies();
      if (threadIdx.x == 0) is_past_the_end[ring.slot] = count == 0, ring.filled().arrive();
      if (count == 0) return ptx::commit_copies(), ptx::wait_for_copies<0>();
    }
  }

  template <typename Store>
  __device__ void multiply(int warp, const Store& store) {
    float sums[kPanels][kOutputs / 8][4] = {};
    for (auto& each : sums) ptx::pin(each);
    for (RingCursor ring(barriers);; ring.release()) {
      ring.wait_until_filled();
      if (__shfl_sync(kAllLanes, is_past_the_end[ring.slot], 0)) break;
      ptx::fence_shared_for_async();
      const auto& panels = stages[ring.slot].panels;
      const auto operand = [first = ptx::describe_operand<128>(panels, sizeof(panels[0]))](int panel, int pair) {
        return ptx::advance_operand(first, panel * sizeof(panels[0]) + pair * sizeof(panels[0][0]));
      };
      ptx::begin_products();
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 16) {
#pragma unroll
        for (int i = 0; i < kPanels; ++i) ptx::wgmma<T, true>(sums[i], operand(i, pair), operand(kPanels, pair));
      }
      ptx::commit_products();
      ptx::wait_for_products<0>();
      for (auto& each : sums) ptx::pin(each);
    }
#pragma unroll
    for (int i = 0; i < kPanels; ++i) store_fragments(sums[i], 64 * i + 16 * warp, 0, store);
  }
};

}  // namespace geomops::conv
