// A block of weight_gradient.cuh in which all warps do alike. They copy both rows of each pair through a ring of stages
// in shared memory, and hand each stage to an engine of outer_product.cuh or outer_hopper.cuh.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::conv {
namespace detail {

// Eight lanes copy a pair's line, a panel at a time. Channels past the end are skipped: their sums are never stored.
template <int kThreads, typename Stage, typename Pairs, typename Source>
__device__ void copy_pairs(Stage& stage, const Pairs& pairs, int count, const Source& features, const Source& grad) {
  constexpr int kAtOnce = kThreads / Stage::kPanelWidth,
                kFromFeatures = Stage::kInputs / kPerGranule<typename Stage::T>;
  static_assert(Stage::kPairs % kAtOnce == 0);
  const int column = threadIdx.x % Stage::kPanelWidth, first = threadIdx.x / Stage::kPanelWidth;
  const auto rows = make_pack<Stage::kPairs / kAtOnce>([&](int i) { return pairs[first + i * kAtOnce]; });
#pragma unroll
  for (int start = 0; start < Stage::kPanels * Stage::kPanelWidth; start += Stage::kPanelWidth) {
    const bool is_feature =
        start + Stage::kPanelWidth <= kFromFeatures || (start < kFromFeatures && start + column < kFromFeatures);
    const Source source = is_feature ? features.from(start + column) : grad.from(start + column - kFromFeatures);
    if (source.granules <= 0) continue;
#pragma unroll
    for (int i = 0; i < Stage::kPairs / kAtOnce; ++i) {
      // The swizzle repeats every eight pairs.
      Granule* const target =
          &stage.granule(first + i * kAtOnce % 8, column) + i * kAtOnce / 8 * 8 * Stage::kPanelWidth;
      source.copy(target + start * Stage::kPairs, is_feature ? rows[i].x : rows[i].y, i * kAtOnce < count - first);
    }
  }
}

}  // namespace detail

// kBlocks such blocks should fit on a multiprocessor.
template <typename Engine, int kStages, int kBlocks_>
struct OuterBlock {
  using Stage = typename Engine::Stage;
  using Operand = typename Stage::T;
  static constexpr int kInputs = Stage::kInputs, kOutputs = Stage::kOutputs;
  static constexpr int kThreads = Engine::kThreads, kBlocks = kBlocks_;
  using Pairs = PairStream<kThreads, Stage::kPairs>;

  Stage stages[kStages];
  typename Pairs::Shared listed;

  template <typename Source, typename Store>
  __device__ __forceinline__ void run(const TapRange& range, const Source& features, const Source& grad,
                                      const Store& store) {
    constexpr int kAhead = kStages - Engine::kStagesInUse;
    Pairs pairs(listed, range);
    Engine engine;
    int copied = 0;
#pragma unroll 1
    for (int step = -kAhead, stage = kStages - kAhead, spare = 0; step < copied; ++step) {
      if (step >= 0) {
        ptx::wait_for_copies<kAhead - 1>();
        engine.retire();
        __syncthreads();
      }
      if (Engine::kStagesInUse > 1 && step >= 0) engine.add(stages[stage]);
      if (const int count = pairs.take()) {
        detail::copy_pairs<kThreads>(stages[spare], pairs, count, features, grad);
        ++copied;
      }
      ptx::commit_copies();
      if (Engine::kStagesInUse == 1 && step >= 0) engine.add(stages[stage]);
      stage = stage + 1 == kStages ? 0 : stage + 1, spare = spare + 1 == kStages ? 0 : spare + 1;
    }
    engine.finish(store);
  }
};

}  // namespace geomops::conv
