// A block of weight_gradient.cuh in which all warps do alike. They copy both rows of each pair through a ring of stages
// in shared memory, and hand each stage to an engine of outer_product.cuh.
#pragma once

#include "geomops/conv/outer_product.cuh"
#include "geomops/conv/pair_stream.cuh"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::conv {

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
    constexpr int kAhead = kStages - 1;
    Pairs pairs(listed, range);
    Engine engine;
    int copied = 0;
#pragma unroll 1
    for (int step = -kAhead, stage = kStages - kAhead, spare = 0; step < copied; ++step) {
      if (step >= 0) {
        ptx::wait_for_copies<kAhead - 1>();
        __syncthreads();
      }
      if (const int count = pairs.take()) {
        copy_pairs<kThreads>(stages[spare], pairs, count, features, grad);
        ++copied;
      }
      ptx::commit_copies();
      if (step >= 0) engine.add(stages[stage]);
      stage = stage + 1 == kStages ? 0 : stage + 1, spare = spare + 1 == kStages ? 0 : spare + 1;
    }
    engine.finish(store);
  }
};

}  // namespace geomops::conv
