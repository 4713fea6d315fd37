// The engines of the weight gradient. Each adds the outer products of a stage of pairs to a block's
// kInputs x kOutputs sums, and at the end hands them to `store(input, output, two adjacent sums)`.
#pragma once

#include "geomops/conv/operands.cuh"
#include "geomops/conv/split.cuh"
#include "geomops/ptx/ldmatrix.cuh"

namespace geomops::conv {

// A pair's line is its kInputs features, then its kOutputs gradients. A stage stores lines in panels 128 bytes wide.
template <typename T_, int kInputs_, int kOutputs_, int kPairs_, bool kSwizzled_>
struct PairStage {
  using T = T_;
  static constexpr int kInputs = kInputs_, kOutputs = kOutputs_, kPairs = kPairs_, kPanelWidth = 8;
  static constexpr bool kSwizzled = kSwizzled_;
  static constexpr int kPanels = (kInputs + kOutputs) / kPerGranule<T> / kPanelWidth;

  Granule panels[kPanels][kPairs][kPanelWidth];

  __device__ Granule& granule(int pair, int index) {
    return panels[index / kPanelWidth][pair][index % kPanelWidth ^ (kSwizzled ? pair % 8 : 0)];
  }
  __device__ T* channel(int pair, int index) {
    return reinterpret_cast<T*>(&granule(pair, index / kPerGranule<T>)) + index % kPerGranule<T>;
  }
};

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

// kWarpsM x kWarpsN warps, each with kM inputs by kN outputs.
template <int kM, int kN, int kWarpsM, int kWarpsN>
struct WarpGrid {
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpSize;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int first_input() { return threadIdx.x / kWarpSize % kWarpsM * kM; }
  __device__ static int first_output() { return threadIdx.x / kWarpSize / kWarpsM * kN; }
};

// Exact float32. A lane has four of every 32 inputs and of every 16 outputs, shared as in FloatProduct.
template <int kM, int kN, int kWarpsM, int kWarpsN, int kPairs>
struct FloatOuter : WarpGrid<kM, kN, kWarpsM, kWarpsN> {
  using Stage = PairStage<float, kM * kWarpsM, kN * kWarpsN, kPairs, false>;
  float sums[kM / 8][kN / 4] = {};

  __device__ int input() const { return this->first_input() + 4 * ((threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 6)); }
  __device__ int output() const { return this->first_output() + 4 * ((threadIdx.x & 1) | (threadIdx.x >> 1 & 2)); }

  __device__ void add(Stage& stage) {
    using Floats = Pack<float, 4>;
    const float *const features = stage.channel(0, input()), *const grad = stage.channel(0, Stage::kInputs + output());
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto load = [&](const float* first, int channel) {
        return *reinterpret_cast<const Floats*>(first + (channel / 32 * kPairs + pair) * 32 + channel % 32);
      };
      const auto a = make_pack<kM / 32>([&](int i) { return load(features, 32 * i); });
      const auto b = make_pack<kN / 16>([&](int j) { return load(grad, 16 * j); });
#pragma unroll
      for (int i = 0; i < kM / 8; ++i) {
#pragma unroll
        for (int j = 0; j < kN / 4; ++j) sums[i][j] += a[i / 4][i % 4] * b[j / 4][j % 4];
      }
    }
  }

  template <typename Store>
  __device__ void finish(const Store& store) {
#pragma unroll
    for (int i = 0; i < kM / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kN / 4; j += 2)
        store(input() + i / 4 * 32 + i % 4, output() + j / 4 * 16 + j % 4, sums[i][j], sums[i][j + 1]);
    }
  }
};

// Hands over 16 inputs of sums in the layout of mma.cuh.
template <int kBlocks, typename Store>
__device__ void store_fragments(const float (&sums)[kBlocks][4], int input, int output, const Store& store) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const float* const two = sums[i / 2] + i % 2 * 2;
    store(input + i % 2 * 8 + lane / 4, output + i / 2 * 8 + lane % 4 * 2, two[0], two[1]);
  }
}

// The same, where a lane's two rows are adjacent inputs, and column c of block j is output 4c + j of each 32.
template <int kBlocks, typename Store>
__device__ void store_interleaved(const float (&sums)[kBlocks][4], int input, int output, const Store& store) {
#pragma unroll
  for (int j = 0; j < kBlocks; j += 2) {
#pragma unroll
    for (int c = 0; c < 4; ++c)
      store(input + c / 2, output + j / 4 * 32 + c % 2 * 4 + j % 4, sums[j][c], sums[j + 1][c]);
  }
}

// mma.sync, for 16-bit types.
template <typename T, int kM, int kN, int kWarpsM, int kWarpsN, int kPairs>
struct TensorOuter : WarpGrid<kM, kN, kWarpsM, kWarpsN> {
  using Stage = PairStage<T, kM * kWarpsM, kN * kWarpsN, kPairs, true>;
  static constexpr int kDepth = 16;
  float sums[kM / 16][kN / 8][4] = {};

  // 16 channels of 16 pairs as mma's first operand, or as two of its second.
  template <bool kFirst>
  __device__ void load(uint32_t (&fragment)[4], Stage& stage, int pair, int channel) const {
    const int lane = this->lane(), channel_half = kFirst ? lane / 8 % 2 : lane / 16;
    const int pair_half = kFirst ? lane / 16 : lane / 8 % 2;
    ptx::load_matrices_transposed(fragment,
                                  stage.channel(pair_half * 8 + lane % 8, channel + channel_half * 8) + pair * 64);
  }

  __device__ void add(Stage& stage) {
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += kDepth) {
      uint32_t a[kM / 16][4], b[4];
#pragma unroll
      for (int i = 0; i < kM / 16; ++i) load<true>(a[i], stage, pair, this->first_input() + 16 * i);
#pragma unroll
      for (int j = 0; j < kN / 8; ++j) {
        if (j % 2 == 0) load<false>(b, stage, pair, Stage::kInputs + this->first_output() + 8 * j);
#pragma unroll
        for (int i = 0; i < kM / 16; ++i) ptx::mma<T>(sums[i][j], a[i], {b[j % 2 * 2], b[j % 2 * 2 + 1]});
      }
    }
  }

  template <typename Store>
  __device__ void finish(const Store& store) {
#pragma unroll
    for (int i = 0; i < kM / 16; ++i)
      store_fragments(sums[i], this->first_input() + 16 * i, this->first_output(), store);
  }
};

// mma.sync on floats: rounded to TF32 or, with kSplits, as split.cuh describes. Any channel may stand for any row or
// column of a product. So lane (g, t) loads channels 4g to 4g + 3 of each 32 at once, for the pairs 2t and 2t + 1.
template <bool kSplits, int kM, int kN, int kWarpsM, int kWarpsN, int kPairs>
struct Tf32Outer : WarpGrid<kM, kN, kWarpsM, kWarpsN> {
  using Stage = PairStage<float, kM * kWarpsM, kN * kWarpsN, kPairs, true>;
  static constexpr int kDepth = 8;
  float sums[kM / 16][kN / 8][4] = {};

  __device__ auto load(Stage& stage, int pair, int channel) const {
    return make_pack<2>([&](int which) {
      const float* const four = stage.channel(this->lane() % 4 * 2 + which, channel + this->lane() / 4 * 4);
      return *reinterpret_cast<const Pack<float, 4>*>(four + pair * 32);
    });
  }

  __device__ void add(Stage& stage) {
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += kDepth) {
      Split<2> b[kN / 8];
#pragma unroll
      for (int panel = 0; panel < kN / 32; ++panel) {
        const auto values = load(stage, pair, Stage::kInputs + this->first_output() + 32 * panel);
#pragma unroll
        for (int i = 0; i < 8; ++i) split_or_round<kSplits>(b[4 * panel + i / 2], i % 2, values[i % 2][i / 2]);
      }
#pragma unroll
      for (int panel = 0; panel < kM / 32; ++panel) {
        const auto values = load(stage, pair, this->first_input() + 32 * panel);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Split<4> a;
#pragma unroll
          for (int i = 0; i < 4; ++i) split_or_round<kSplits>(a, i, values[i / 2][2 * half + i % 2]);
#pragma unroll
          for (int j = 0; j < kN / 8; ++j) {
            float (&target)[4] = sums[2 * panel + half][j];
            kSplits ? split_mma(target, a, b[j]) : ptx::mma<float>(target, a.high, b[j].high);
          }
        }
      }
    }
  }

  template <typename Store>
  __device__ void finish(const Store& store) {
    const int input = this->first_input() + this->lane() / 4 * 4, output = this->first_output() + this->lane() % 4 * 8;
#pragma unroll
    for (int i = 0; i < kM / 16; ++i) store_interleaved(sums[i], input + i / 2 * 32 + i % 2 * 2, output, store);
  }
};

}  // namespace geomops::conv
