// The weight gradient's engines on sm_90a: see outer_product.cuh. Each has a warpgroup for every 64 inputs, and leaves
// one stage's products running while it gets the next stage ready.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/ptx/mbarrier.cuh"
#include "geomops/ptx/wgmma.cuh"

namespace geomops::conv {

// 16-bit types, which wgmma reads as they were copied.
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

// float32, as split.cuh describes. wgmma cannot read floats across their lines. So features go through registers, and
// the block rewrites each stage's gradients with a line for each output. Plain TF32 would not repay that.
//
// Any order of channels and pairs will do, and this one meets no bank conflict:
//   a warp's rows g and g + 8 are its inputs 2g and 2g + 1;
//   line 8j + c of each 32 is output 4c + j;
//   a step's depths t and t + 4 are its pairs 2t and 2t + 1.
template <int kInputs, int kOutputs>
struct HopperSplitOuter {
  static constexpr int kThreads = kInputs / 64 * ptx::kWarpgroupSize, kStagesInUse = 1, kSteps = 4, kPairs = 8 * kSteps;
  static_assert(kSteps * kOutputs / 2 <= kThreads);

  struct Stage : PairStage<float, kInputs, kOutputs, kPairs, true> {
    Granule lines[2][kOutputs][2 * kSteps];  // the high parts, then the low
  };

  float sums[kOutputs / 8][4] = {};
  float terms[kOutputs / 8][4] = {};  // the last stage's

  __device__ void retire() const {}

  __device__ void add(Stage& stage) {
#if GEOMOPS_HAS_WGMMA
    transpose_gradients(stage);
    const int lane = threadIdx.x % kWarpSize, input = threadIdx.x / kWarpSize * 16 + lane / 4 * 2;
    const auto values = make_pack<2 * kSteps>([&](int i) {
      return *reinterpret_cast<const Pack<float, 2>*>(stage.channel(lane % 4 * 2 + i % 2, input) + i / 2 * 8 * 32);
    });
    ptx::fence_shared_for_async();
    __syncthreads();
    collect();
    Split<4> a[kSteps];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) a[i / 4].set(i % 4, values[i / 2][i % 2]);
    const uint64_t lines = ptx::describe_operand<128>(stage.lines);
    const auto b = [&](int step, int low) {
      return ptx::advance_operand(lines, low * sizeof(stage.lines[0]) + 32 * step);
    };
    ptx::begin_products();
    split_wgmma(terms, a, b);
    ptx::commit_products();
#else
    __trap();
#endif
  }

  template <typename Store>
  __device__ void finish(const Store& store) {
#if GEOMOPS_HAS_WGMMA
    collect();
    const int lane = threadIdx.x % kWarpSize;
    store_interleaved(sums, threadIdx.x / kWarpSize * 16 + lane / 4 * 2, lane % 4 * 8, store);
#else
    __trap();
#endif
  }

 private:
  // A thread takes four outputs of four pairs.
  __device__ static void transpose_gradients(Stage& stage) {
    const int column = threadIdx.x % 8, depth = threadIdx.x / 8 % (2 * kSteps), panel = threadIdx.x / (16 * kSteps);
    if (32 * panel >= kOutputs) return;
    const auto values = make_pack<4>([&](int i) {
      const int pair = depth / 2 * 8 + 2 * i + depth % 2;
      return *reinterpret_cast<const Pack<float, 4>*>(stage.channel(pair, kInputs + 32 * panel + 4 * column));
    });
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Split<4> parts;
#pragma unroll
      for (int i = 0; i < 4; ++i) parts.set(i, values[i][j]);
      const int line = 32 * panel + 8 * j + column;
      stage.lines[0][line][depth ^ column] = bit_cast<Granule>(parts.high);
      stage.lines[1][line][depth ^ column] = bit_cast<Granule>(parts.low);
    }
  }

  __device__ void collect() {
    ptx::wait_for_products<0>();
    ptx::pin(terms);
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i) sums[i / 4][i % 4] += terms[i / 4][i % 4];
  }
};

}  // namespace geomops::conv
