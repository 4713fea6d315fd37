// Tensor-core tiles for float16, bfloat16 and, as float, TF32. A warp takes 8 adjacent pixels. Their partners at
// all of a chunk's shifts lie in a few windows of 16 pixels, and the pairs are a diagonal band of pixels x window.
#pragma once

#include "geomops/ptx/ldmatrix.cuh"
#include "geomops/ptx/mma.cuh"
#include "grids.cuh"

namespace geomops::correlation {

template <typename Chunk>
struct MmaBand {
  static constexpr int kPixels = 8, kWindow = 16, kWindows = (kPixels + Chunk::kReach) / kWindow;
  static_assert(kWindows * kWindow == kPixels + Chunk::kReach);

  template <typename T>
  using Operand = T;  // as shared memory holds it

  // A lane's place in the operands: see ptx/mma.cuh.
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;

  // Whether a partner this many columns into the chunk is at one of its shifts.
  __device__ static bool has(int offset) { return unsigned(offset) <= Chunk::kReach && offset % Chunk::kStep == 0; }
};

// costs[window, pixels] += input2[window, channels] * input1[channels, pixels], and the band is kept.
// A warp takes kOwn rows of input2 at every vertical shift of the group.
template <typename T, typename Tiling>
struct MmaForward : Tiling, MmaBand<typename Tiling::Chunk> {
  using Chunk = typename Tiling::Chunk;
  using Band = MmaBand<Chunk>;
  using Band::g, Band::t, Band::lane, Band::kPixels, Band::kWindow, Band::kWindows;
  using Tiling::kRows, Tiling::kColumns, Tiling::kGroup, Tiling::kChannels, Tiling::kOwn;
  static constexpr int kDepth = 32 / sizeof(T), kRounds = 1;
  static constexpr int kAcross = kColumns / kPixels, kThreads = kWarpSize * kAcross * kRows / kOwn;

  const int column = threadIdx.x / kWarpSize % kAcross * kPixels, row = threadIdx.x / (kWarpSize * kAcross) * kOwn;
  float sums[kOwn][kGroup][kWindows][4] = {};

  __device__ bool has_work(Range first_rows, Range second_rows, Range columns, int) const {
    return first_rows.meets(row, kOwn + kGroup - 1) && second_rows.has(row) && columns.has(column);
  }

  // One product's depth of channels for 8 or 16 pixels, as operand b or a.
  template <int N, typename Features>
  __device__ __forceinline__ void load_operand(uint32_t (&operand)[N], const Features& features, int c, int y,
                                               int x) const {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        operand[k] = ptx::round_to_tf32(*features.at(c + t + k / (N / 2) * 4, y, x + g + k % (N / 2) * 8));
      }
    } else {
      const int k = lane / 8 % N;
      ptx::load_matrices_transposed(operand, features.at(c + lane % 8 + k / (N / 2) * 8, y, x + k % (N / 2) * 8));
    }
  }

  template <typename First, typename Second>
  __device__ __forceinline__ void add(const First& first, const Second& second, int skew) {
#pragma unroll
    for (int c = 0; c < kChannels; c += kDepth) {
      uint32_t windows[kOwn][kWindows][4];
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
#pragma unroll
        for (int w = 0; w < kWindows; ++w) load_operand(windows[r][w], second, c, row + r, column + skew + w * kWindow);
      }
#pragma unroll
      for (int y = 0; y < kOwn + kGroup - 1; ++y) {
        uint32_t pixels[2];
        load_operand(pixels, first, c, row + y, column);
#pragma unroll
        for (int r = 0; r < kOwn; ++r) {
          const int shift = r + kGroup - 1 - y;
          if (shift < 0 || shift >= kGroup) continue;
#pragma unroll
          for (int w = 0; w < kWindows; ++w) ptx::mma<T>(sums[r][shift][w], windows[r][w], pixels);
        }
      }
    }
  }

  // Costs whose partner is outside `partners` are zero.
  template <typename Costs>
  __device__ __forceinline__ void write(Costs& costs, int, Range partners) const {
    using V = typename Costs::Element;
#pragma unroll
    for (int k = 0; k < kWindows * 4; ++k) {
      const int partner = g + k / 2 * 8, pixel = 2 * t + k % 2;
      if (!Band::has(partner - pixel)) continue;
      const bool inside = partners.has(column + partner);
      V* target = costs.at(unsigned(partner - pixel) / Chunk::kStep, row, column + pixel);
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
#pragma unroll
        for (int shift = 0; shift < kGroup; ++shift) {
          target[shift * Chunk::kShifts * Costs::kPitch + r * kColumns] = V(inside ? sums[r][shift][k / 4][k % 4] : 0);
        }
      }
    }
  }
};

// gradient[channels, pixels] += other[channels, window] * band[window, pixels], where each lane gathers its part of
// the band from the weights. A warp takes every row and channel, so that one gather serves several products.
template <typename T, typename Tiling>
struct MmaBackward : Tiling, MmaBand<typename Tiling::Chunk> {
  using Chunk = typename Tiling::Chunk;
  using Band = MmaBand<Chunk>;
  using Band::g, Band::t, Band::lane, Band::kPixels, Band::kWindow, Band::kWindows;
  using Tiling::kRows, Tiling::kColumns, Tiling::kChannels;
  static constexpr int kDepth = 32 / sizeof(T), kChannelUnit = 16, kUnits = kChannels / kChannelUnit;
  static constexpr int kThreads = kWarpSize * kColumns / kPixels;
  static_assert(Tiling::kOwn == kChannels);

  const int column = threadIdx.x / kWarpSize * kPixels;
  const bool mirrored;
  float sums[kRows][kUnits][4] = {};

  __device__ explicit MmaBackward(bool mirrored) : mirrored(mirrored) {}

  __device__ bool has_work(int, int columns) const { return column < columns; }

  // In every type a lane has partners 2t and 2t + 1 of each 8. For TF32 that permutes the depth of both operands.
  template <typename Other>
  __device__ __forceinline__ void load_partners(uint32_t (&operand)[4], const Other& other, int c, int x) const {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const auto pair = Vector<float, 2>::load(other.at(c + g + 8 * k, 0, column + x + 2 * t));
        operand[k] = ptx::round_to_tf32(pair.values[0]), operand[k + 2] = ptx::round_to_tf32(pair.values[1]);
      }
    } else {
      ptx::load_matrices(operand, other.at(c + lane % 16, 0, column + x + lane / 16 * 8));
    }
  }

  // Where this lane finds the weights that pixel g gives partners x + 2t and the next. A pair that is off the band
  // points at some other weight, which is loaded and then dropped: that is cheaper than a predicate for each.
  template <typename Weights>
  __device__ __forceinline__ int2 locate(int x) const {
    const auto offset = [&](int partner) {
      const int shift = Band::has(partner - g) ? unsigned(partner - g) / Chunk::kStep : x == 0 ? 0 : Chunk::kShifts - 1;
      return Weights::offset(shift, 0, column + (mirrored ? partner : g));
    };
    if (Chunk::kStep == 1) return {offset(x + 2 * t), offset(x + 2 * t + 1)};
    return {offset(x + 2 * t + g % 2), offset(x + 2 * t + g % 2)};  // only one of the two is on the band
  }

  // Part k of operand b for 8 partners. float32 weights for 16-bit inputs become the sum of two operands, so that
  // they are not rounded on the way.
  template <typename Weights, int kParts>
  __device__ __forceinline__ void gather(uint32_t (&band)[kParts][2], int k, const Weights& weights, int r, int x,
                                         int skew) const {
    const auto* row = weights.at(0, r, mirrored ? skew : 0);
    const int2 at = locate<Weights>(x);
    const bool has_left = Band::has(x + 2 * t - g), has_right = Band::has(x + 2 * t + 1 - g);
    if constexpr (sizeof(*row) == 2) {
      band[0][k] =
          __byte_perm(row[at.x].bits, row[at.y].bits, (has_left ? 0x10 : 0x22) | (has_right ? 0x5400 : 0x2200));
    } else {
      const float any_left = row[at.x], any_right = row[at.y];
      const float left = has_left ? any_left : 0, right = has_right ? any_right : 0;
      if constexpr (sizeof(T) == 4) {
        band[0][0] = ptx::round_to_tf32(left), band[0][1] = ptx::round_to_tf32(right);
      } else {
        const Vector<T, 2> high{T(left), T(right)};
        const Vector<T, 2> low{T(left - widen(high.values[0])), T(right - widen(high.values[1]))};
        band[0][k] = bit_cast<uint32_t>(high), band[1][k] = bit_cast<uint32_t>(low);
      }
    }
  }

  template <typename Other, typename Weights>
  __device__ __forceinline__ void add(const Other& other, const Weights& weights, int skew) {
    constexpr int kParts = sizeof(typename Weights::Element) / sizeof(T);
#pragma unroll
    for (int x = 0; x < kWindows * kWindow; x += kDepth) {
      uint32_t partners[kUnits][4];
#pragma unroll
      for (int u = 0; u < kUnits; ++u) load_partners(partners[u], other, u * kChannelUnit, x + skew);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        uint32_t band[kParts][2];
#pragma unroll
        for (int k = 0; k < kDepth / 8; ++k) gather(band, k, weights, r, x + 8 * k, skew);
#pragma unroll
        for (int k = 0; k < kParts * kUnits; ++k) {
          ptx::mma<T>(sums[r][k % kUnits], partners[k % kUnits], band[k / kUnits]);
        }
      }
    }
  }

  // Returns whether all of this thread's sums are finite.
  template <typename Result>
  __device__ __forceinline__ bool write(Result& result) const {
    float zero = 0;
#pragma unroll
    for (int k = 0; k < 2 * kUnits; ++k) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float left = sums[r][k / 2][k % 2 * 2], right = sums[r][k / 2][k % 2 * 2 + 1];
        zero += 0 * left, zero += 0 * right;
        Vector<T, 2>{T(left), T(right)}.store(result.at(8 * k + g, r, column + 2 * t));
      }
    }
    return zero == 0;
  }
};

}  // namespace geomops::correlation
