// A warp's product over one slab of depth: a band's 64 gathered rows times 32 lines of packed
// weights. Fragments of 16 rows that are all absent are skipped.
//
// With g = row() and t = quarter(), a lane's sums[f][j] are those of rows 16f + g and 16f + g + 8, and of lines
// 8j + 2t and 8j + 2t + 1: the layout of mma.cuh, which the float32 product adopts so that they share all else.
#pragma once

#include "geomops/conv/output.cuh"
#include "geomops/ptx/ldmatrix.cuh"

namespace geomops::conv {

constexpr int kFragments = 4;

template <int kGroups>
using BandSums = float[kFragments][4 * kGroups][4];

// A bit for every 16 of a band's input rows that are not all absent. Lane l has rows l and l + 32.
__device__ __forceinline__ uint32_t present_fragments(const Pack<int, 2>& inputs) {
  const auto present = make_pack<2>([&](int i) { return __ballot_sync(kAllLanes, inputs[i] >= 0); });
  return (present[0] << 16 != 0) | (present[0] >> 16 != 0) << 1 | (present[1] << 16 != 0) << 2 |
         (present[1] >> 16 != 0) << 3;
}

// Writes a warp's sums to a band's output `rows`.
template <typename Lanes, int kBlocks, typename T>
__device__ __forceinline__ void store_band(const float (&sums)[kFragments][kBlocks][4], const int* rows,
                                           int first_output, const Output<T>& out, const Carry& carry) {
  const auto own = make_pack<8>([&](int i) { return rows[Lanes::row() + 8 * i]; });
  const int first = first_output + 8 * Lanes::quarter();
  constexpr int kRuns = kBlocks / 4;
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const auto runs = make_pack<2 * kRuns>([&](int i) { return run_of(sums[f] + 4 * (i / 2), i % 2); });
    out.store(Patch<2, kRuns, 8>{{own[2 * f], own[2 * f + 1]}, first, runs}, out.lines + first, carry);
  }
}

struct Slab {
  const Granule *rows, *weights;
  int width;           // of the block's weights, in lines
  uint32_t fragments;  // a bit for every 16 rows that are not all zeros
  uint32_t granules;   // those of the depth that are not padding

  __device__ bool has(int fragment) const { return fragments >> fragment & 1; }

  // mma's first operand, for one of the two steps of the depth.
  __device__ void load_rows(uint32_t (&a)[4], int fragment, int step) const {
    const int lane = threadIdx.x % kWarpSize;
    ptx::load_matrices(a, rows + in_slab(lane % 16, 2 * step + lane / 16) + 16 * fragment * kSlab);
  }
  // Its second, for both steps.
  __device__ void load_weights(uint32_t (&b)[4], int first_line) const {
    const int lane = threadIdx.x % kWarpSize;
    ptx::load_matrices(b, weights + in_slab(lane % 8, lane / 8) + first_line * kSlab);
  }
};

struct MmaLanes {
  __device__ static int row() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int quarter() { return threadIdx.x % 4; }
};

// mma.sync, for 16-bit types and TF32.
template <typename T_>
struct TensorProduct : MmaLanes {
  using T = T_;
  using Operand = T;
  static constexpr SlabLayout kLayout = std::is_same_v<T, float> ? SlabLayout::tf32_lines : SlabLayout::lines;

  template <int kBlocks>
  __device__ static void add(float (&sums)[kFragments][kBlocks][4], const Slab& slab) {
    uint32_t a[kFragments][2][4], b[kBlocks][4];
#pragma unroll
    for (int step = 0; step < 2; ++step) slab.load_rows(a[0][step], 0, step);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) slab.load_weights(b[j], 8 * j);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
#pragma unroll
      for (int step = 0; step < 2 && f + 1 < kFragments; ++step) slab.load_rows(a[f + 1][step], f + 1, step);
      if (!slab.has(f)) continue;
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        if constexpr (kLayout == SlabLayout::tf32_lines) {
#pragma unroll
          for (uint32_t& value : a[f][step]) value = ptx::round_to_tf32(bit_cast<float>(value));
        }
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) ptx::mma<T>(sums[f][j], a[f][step], {b[j][2 * step], b[j][2 * step + 1]});
      }
    }
  }
};

// float32 by mma.sync: see split.cuh.
struct SplitProduct : MmaLanes {
  using T = float;
  using Operand = float;
  static constexpr SlabLayout kLayout = SlabLayout::split_lines;

  template <int kBlocks>
  __device__ static void add(float (&sums)[kFragments][kBlocks][4], const Slab& slab) {
    Split<4> b[kBlocks];
#pragma unroll
    for (int j = 0; j < kBlocks; ++j)
      slab.load_weights(b[j].high, 8 * j), slab.load_weights(b[j].low, slab.width + 8 * j);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if (!slab.has(f)) continue;
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32_t words[4];
        slab.load_rows(words, f, step);
        Split<4> a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a.set(i, bit_cast<float>(words[i]));
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) {
          const uint32_t *high = b[j].high + 2 * step, *low = b[j].low + 2 * step;
          split_mma(sums[f][j], a, {{high[0], high[1]}, {low[0], low[1]}});
        }
      }
    }
  }
};

// Register tiles of float32. Lanes that differ in bit 0 share their rows and those that differ in bit 1 their weights,
// which is the pattern that lets shared memory serve a 16-byte load in two cycles instead of four.
template <typename T_>
struct FloatProduct {
  using T = T_;
  using Operand = float;
  static constexpr SlabLayout kLayout = SlabLayout::floats;

  __device__ static int row() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 6); }
  __device__ static int quarter() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 2); }

  __device__ static void add(BandSums<1>& sums, const Slab& slab) {
    using Floats = Pack<float, 4>;
    const auto* const my_weights = reinterpret_cast<const Pack<float, 8>*>(slab.weights) + quarter();
#pragma unroll
    for (int granule = 0; granule < kSlab; ++granule) {
      if (granule >= slab.granules) break;
      const auto* const my_rows = reinterpret_cast<const Floats*>(slab.rows + in_slab(row(), granule));
      const auto factors = make_pack<4>([&](int k) { return my_weights[(4 * granule + k) * 4]; });
      const auto values = make_pack<2 * kFragments>([&](int r) { return my_rows[8 * r * kSlab]; });
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (!slab.has(f)) continue;
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          const int k = i / 16, lower = i / 8 % 2, c = i % 8;
          sums[f][c / 2][2 * lower + c % 2] += values[2 * f + lower][k] * factors[k][c];
        }
      }
    }
  }
};

}  // namespace geomops::conv
