// Register tiles for float32, and for bfloat16 where tensor cores lack it. Shared memory delivers a quarter as many
// values as the multipliers can use, so each thread works on 4 adjacent pixels at every shift of a chunk, and on
// several rows, from one window of partners.
#pragma once

#include "grids.cuh"

namespace geomops::correlation {

constexpr int kQuad = 4;
using Quad = Vector<float, kQuad>;

template <int N>
__device__ __forceinline__ void load_quads(float (&values)[N], const float* source) {
#pragma unroll
  for (int k = 0; k < N; k += kQuad) {
    const Quad quad = Quad::load(source + k);
#pragma unroll
    for (int e = 0; e < kQuad; ++e) values[k + e] = quad.values[e];
  }
}

// A thread takes 4 pixels, one row of input2, and kRounds vertical shifts.
template <typename Tiling>
struct FmaForward : Tiling {
  template <typename>
  using Operand = float;  // as shared memory holds it
  using Chunk = typename Tiling::Chunk;
  using Tiling::kRows, Tiling::kColumns, Tiling::kGroup, Tiling::kChannels;
  static constexpr int kRounds = Tiling::kOwn, kLanes = kColumns / kQuad, kThreads = kLanes * kRows * kGroup / kRounds;

  const int column = threadIdx.x % kLanes * kQuad, row = threadIdx.x / kLanes % kRows;
  const int part = threadIdx.x / (kLanes * kRows), top = row + kGroup - kRounds * (part + 1);
  float sums[kRounds][Chunk::kShifts][kQuad] = {};

  __device__ bool has_work(Range first_rows, Range second_rows, Range columns, int shifts) const {
    return first_rows.meets(top, kRounds) && second_rows.has(row) && columns.has(column) && part * kRounds < shifts;
  }

  template <typename First, typename Second>
  __device__ __forceinline__ void add(const First& first, const Second& second, int skew) {
#pragma unroll(kChannels > 8 && kRounds > 1 ? 4 : 8)
    for (int c = 0; c < kChannels; ++c) {
      float window[kQuad + Chunk::kReach], pixels[kRounds][kQuad];
      load_quads(window, second.at(c, row, column + skew));
#pragma unroll
      for (int k = 0; k < kRounds; ++k) load_quads(pixels[k], first.at(c, top + kRounds - 1 - k, column));
#pragma unroll
      for (int k = 0; k < kRounds; ++k) {
#pragma unroll
        for (int e = 0; e < kQuad; ++e) {
#pragma unroll
          for (int s = 0; s < Chunk::kShifts; ++s) sums[k][s][e] += pixels[k][e] * window[e + s * Chunk::kStep];
        }
      }
    }
  }

  // Costs whose partner is outside `partners` are zero.
  template <typename Costs>
  __device__ __forceinline__ void write(Costs& costs, int round, Range partners) const {
#pragma unroll
    for (int s = 0; s < Chunk::kShifts; ++s) {
      using V = typename Costs::Element;
      Vector<V, kQuad> quad;
#pragma unroll
      for (int e = 0; e < kQuad; ++e) {
        quad.values[e] = V(partners.has(column + e + s * Chunk::kStep) ? sums[round][s][e] : 0);
      }
      quad.store(costs.at(part * Chunk::kShifts + s, row, column));
    }
  }
};

// A thread takes 4 pixels, kOwn channels and every row. Four neighbouring lanes take the same pixels, so that they
// share each load of the weights.
template <typename Tiling>
struct FmaBackward : Tiling {
  template <typename>
  using Operand = float;  // as shared memory holds it
  using Chunk = typename Tiling::Chunk;
  using Tiling::kRows, Tiling::kColumns, Tiling::kChannels, Tiling::kOwn;
  static constexpr int kSharing = 4, kLanes = kColumns / kQuad, kThreads = kLanes * kChannels / kOwn;

  const int column = threadIdx.x / kSharing % kLanes * kQuad;
  const int channel = threadIdx.x / (kSharing * kLanes) * kSharing * kOwn + threadIdx.x % kSharing;
  const bool mirrored;
  float sums[kRows][kOwn][kQuad] = {};

  __device__ explicit FmaBackward(bool mirrored) : mirrored(mirrored) {}

  __device__ bool has_work(int channels, int columns) const { return channel < channels && column < columns; }

  // Four weights that start `offset` columns after an aligned address.
  __device__ __forceinline__ static Quad load_weights(const float* aligned, int offset) {
    using Pair = Vector<float, 2>;
    const float* source = aligned + offset;
    if (offset % 4 == 0) return Quad::load(source);
    const Pair pair = Pair::load(source + offset % 2);
    if (offset % 2 == 1) return {source[0], pair.values[0], pair.values[1], source[3]};
    const Pair next = Pair::load(source + 2);
    return {pair.values[0], pair.values[1], next.values[0], next.values[1]};
  }

  template <bool kMirrored, typename Other, typename Weights>
  __device__ __forceinline__ void add_shifts(const Other& other, const Weights& weights, int skew) {
    float windows[kOwn][kQuad + Chunk::kReach];
#pragma unroll
    for (int c = 0; c < kOwn; ++c) load_quads(windows[c], other.at(channel + c * kSharing, 0, column + skew));
#pragma unroll
    for (int s = 0; s < Chunk::kShifts; ++s) {
      Quad quads[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        quads[r] = load_weights(weights.at(s, r, column + (kMirrored ? skew : 0)), kMirrored ? s * Chunk::kStep : 0);
      }
#pragma unroll
      for (int k = 0; k < kQuad * kOwn * kRows; ++k) {
        // Back and forth over the rows, so that each product shares a factor with the one before.
        const int e = k / (kOwn * kRows), c = k / kRows % kOwn, r = c % 2 ? kRows - 1 - k % kRows : k % kRows;
        sums[r][c][e] += quads[r].values[e] * windows[c][e + s * Chunk::kStep];
      }
    }
  }

  template <typename Other, typename Weights>
  __device__ __forceinline__ void add(const Other& other, const Weights& weights, int skew) {
    mirrored ? add_shifts<true>(other, weights, skew) : add_shifts<false>(other, weights, skew);
  }

  // Returns whether all of this thread's sums are finite.
  template <typename Result>
  __device__ __forceinline__ bool write(Result& result) const {
    float zero = 0;
#pragma unroll
    for (int k = 0; k < kRows * kOwn; ++k) {
      const float (&sum)[kQuad] = sums[k / kOwn][k % kOwn];
      // Adding 0 makes a copy. Sums that were stored as they are would be tied to the register banks of their factors.
      using T = typename Result::Element;
      const Vector<T, kQuad> quad{T(sum[0] + 0), T(sum[1] + 0), T(sum[2] + 0), T(sum[3] + 0)};
      quad.store(result.at(channel + k % kOwn * kSharing, k / kOwn, column));
#pragma unroll
      for (int e = 0; e < kQuad; ++e) zero += 0 * widen(quad.values[e]);
    }
    return zero == 0;
  }
};

}  // namespace geomops::correlation
