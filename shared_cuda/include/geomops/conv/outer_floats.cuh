// The float32 and TF32 weight gradient on sm_90a. wgmma cannot read floats across their lines, so features pass through
// registers, and gradients are rewritten with a line for each output. That is work enough for a warpgroup of its own:
//
//   gatherers    The first warpgroup streams a tap's pairs, and fills a ring of stages with 32 of them each. Features
//                go by cp.async. Gradients wait in registers for kAhead stages, and are then split or rounded, and
//                stored transposed.
//   multipliers  A warpgroup for every 64 inputs. Each waits for its own products, while another keeps the tensor
//                cores busy.
//
// Any order of channels and pairs will do, and this one meets no bank conflict:
//   a warp's rows g and g + 8 are its inputs 2g and 2g + 1;
//   line 8j + c of each 32 is output 4c + j;
//   a step's depths t and t + 4 are its pairs 2t and 2t + 1.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/conv/ring.cuh"
#include "geomops/ptx/ld.cuh"
#include "geomops/ptx/setmaxnreg.cuh"

namespace geomops::conv {

// kInputs by kOutputs, with the products of split.cuh if kSplits. kBlocks blocks should fit on a multiprocessor.
template <bool kSplits, int kInputs_, int kOutputs_, int kStages, int kAhead, int kBlocks_>
struct FloatsBlock {
  using Operand = float;
  static constexpr int kInputs = kInputs_, kOutputs = kOutputs_, kBlocks = kBlocks_;
  static constexpr int kGatherers = ptx::kWarpgroupSize, kMultipliers = kInputs / 64 * ptx::kWarpgroupSize;
  static constexpr int kThreads = kGatherers + kMultipliers, kSteps = 4, kPairs = 8 * kSteps;
  static_assert(kAhead < kStages);
  using Pairs = PairStream<kGatherers, kPairs>;

  struct Stage {
    PairStage<float, kInputs, 0, kPairs, true> features;
    Granule lines[kSplits ? 2 : 1][kOutputs][2 * kSteps];  // the high parts, then the low
  };

  Stage stages[kStages];
  typename Pairs::Shared listed;
  RingBarriers<kStages> barriers;
  bool is_past_the_end[kStages];

  template <typename Store>
  __device__ __forceinline__ void run(const TapRange& range, const Rows& features, const Rows& grad,
                                      const Store& store) {
#if GEOMOPS_HAS_WGMMA
    if (threadIdx.x < kStages) {
      barriers.filled[threadIdx.x].initialise(2 * kGatherers);
      barriers.emptied[threadIdx.x].initialise(kMultipliers);
    }
    __syncthreads();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) - kGatherers / kWarpSize;
    if (warp < 0) {
      if constexpr (kLendsRegisters) ptx::shrink_registers_to<kRegisters - 2 * kLent>();
      gather(Pairs(listed, range), features, grad);
    } else {
      if constexpr (kLendsRegisters) ptx::grow_registers_to<kRegisters + kLent>();
      multiply(warp, store);
    }
#else
    __trap();
#endif
  }

 private:
  // Three warpgroups start with kRegisters a thread, which is too few beside 128 sums and terms.
  static constexpr int kRegisters = 168, kLent = 16;
  static constexpr bool kLendsRegisters = (kSplits ? 2 : 1) * kOutputs == 256;
  static_assert(!kLendsRegisters || (kInputs == 128 && kBlocks == 1));

  // A gatherer has four pairs of a stage, and four channels of each in every other panel of 32.
  static constexpr int kPanelsAtOnce = kGatherers / (8 * 2 * kSteps), kTurns = ceil_div(kOutputs, 32 * kPanelsAtOnce);
  __device__ static int column() { return threadIdx.x % 8; }
  __device__ static int depth() { return threadIdx.x / 8 % (2 * kSteps); }
  __device__ static int pair(int i) { return depth() / 2 * 8 + 2 * i + depth() % 2; }
  __device__ static int panel(int turn) { return turn * kPanelsAtOnce + threadIdx.x / (8 * 2 * kSteps); }

  struct Gradients {
    int pairs;
    Pack<Pack<Granule, 4>, kTurns> values;  // by turn and pair
  };

  __device__ void gather(Pairs pairs, const Rows& features, const Rows& grad) {
    RingCursor fetching(barriers), finishing(barriers);
    Gradients waiting[kAhead];
#pragma unroll
    for (auto& each : waiting) each = fetch(fetching, pairs, features, grad);
    for (;;) {
#pragma unroll
      for (auto& each : waiting) {
        finish(finishing, each);
        if (each.pairs == 0) return ptx::commit_copies(), ptx::wait_for_copies<0>();
        each = fetch(fetching, pairs, features, grad);
      }
    }
  }

  // Features past the last channel are skipped: their sums are never stored.
  __device__ Gradients fetch(RingCursor<kStages>& ring, Pairs& pairs, const Rows& features, const Rows& grad) {
    const int count = pairs.take();
    const auto rows = make_pack<4>([&](int i) { return pairs[pair(i)]; });
    const auto values = make_pack<kTurns>([&](int turn) {
      const Rows source = grad.from(8 * panel(turn) + column());
      const int valid = source.granules > 0 && 32 * panel(turn) < kOutputs ? count : 0;
      return make_pack<4>([&](int i) { return ptx::load_or_zero(source.at(rows[i].y), pair(i) < valid); });
    });
    ring.wait_until_emptied();
#pragma unroll
    for (int turn = 0; turn < kInputs / (32 * kPanelsAtOnce); ++turn) {
      const int granule = 8 * panel(turn) + column();
      const Rows source = features.from(granule);
      if (source.granules <= 0) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Granule& target = stages[ring.slot].features.panels[panel(turn)][pair(i)][column() ^ pair(i) % 8];
        ptx::copy_async<16>(&target, source.at(rows[i].x), pair(i) < count);
      }
    }
    ring.filled().arrive_after_copies();
    ring.advance();
    return {count, values};
  }

  __device__ void finish(RingCursor<kStages>& ring, const Gradients& gradients) {
    auto& lines = stages[ring.slot].lines;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (kOutputs % (32 * kPanelsAtOnce) != 0 && 32 * panel(turn) >= kOutputs) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Split<4> parts;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          split_or_round<kSplits>(parts, i, bit_cast<Pack<float, 4>>(gradients.values[turn][i])[j]);
        const int line = 32 * panel(turn) + 8 * j + column();
        lines[0][line][depth() ^ column()] = bit_cast<Granule>(parts.high);
        if constexpr (kSplits) lines[1][line][depth() ^ column()] = bit_cast<Granule>(parts.low);
      }
    }
    if (threadIdx.x == 0) is_past_the_end[ring.slot] = gradients.pairs == 0;
    ring.filled().arrive();
    ring.advance();
  }

  template <typename Store>
  __device__ void multiply(int warp, const Store& store) {
    const int lane = threadIdx.x % kWarpSize, input = 16 * warp + lane / 4 * 2;
    float sums[kOutputs / 8][4] = {};
    ptx::pin(sums);
    for (RingCursor ring(barriers);;) {
      ring.wait_until_filled();
      Stage& stage = stages[ring.slot];
      const auto values = make_pack<2 * kSteps>([&](int i) {
        const float* const two = stage.features.channel(lane % 4 * 2 + i % 2, input) + i / 2 * 8 * 32;
        return *reinterpret_cast<const Pack<float, 2>*>(two);
      });
      if (__shfl_sync(kAllLanes, is_past_the_end[ring.slot], 0)) break;
      ptx::fence_shared_for_async();  // ordinary stores wrote the lines
      Split<4> a[kSteps];
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) split_or_round<kSplits>(a[i / 4], i % 4, values[i / 2][i % 2]);
      const auto b = [lines = ptx::describe_operand<128>(stage.lines)](int step, int low) {
        return ptx::advance_operand(lines, low * sizeof(stage.lines[0]) + 32 * step);
      };
      float terms[kOutputs / 8][4];
      ptx::begin_products();
      if constexpr (kSplits) {
        split_wgmma(terms, a, b);
      } else {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) ptx::wgmma_tf32<true>(sums, a[step].high, b(step, 0));
      }
      ptx::commit_products();
      ptx::wait_for_products<0>();
      ptx::pin(kSplits ? terms : sums);
      ring.release();
#pragma unroll
      for (int i = 0; kSplits && i < kOutputs / 2; ++i) sums[i / 4][i % 4] += terms[i / 4][i % 4];
    }
    store_interleaved(sums, input, lane % 4 * 8, store);
  }
};

}  // namespace geomops::conv
