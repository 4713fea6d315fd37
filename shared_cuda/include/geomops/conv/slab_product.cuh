// A warp's product over one slab of depth: a band's 64 gathered rows times 32 lines of packed weights.
//
// With g = row() and t = quarter(), a lane's sums[f][j] are those of rows 16f + g and 16f + g + 8, and of lines
// 8j + 2t and 8j + 2t + 1: the layout of mma.cuh, which the float32 product adopts so that they share all else.
#pragma once

#include "geomops/conv/packing.cuh"
#include "geomops/ptx/ldmatrix.cuh"

namespace geomops::conv {

constexpr int kFragments = 4;
using BandSums = float[kFragments][4][4];

// The part of a slab that is not known to be zeros.
struct SlabExtent {
  uint32_t fragments;  // a bit for every 16 rows
  uint32_t granules;
};

// mma.sync, for 16-bit types and TF32.
template <typename T_>
struct TensorProduct {
  using T = T_;
  static constexpr int kStages = 4, kBlocks = 4;
  static constexpr SlabLayout kLayout = std::is_same_v<T, float> ? SlabLayout::tf32_lines : SlabLayout::lines;

  __device__ static int row() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int quarter() { return threadIdx.x % 4; }

  __device__ static void add(BandSums& sums, const Granule* rows, const Granule* weights, SlabExtent) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t a[4], b[4][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) ptx::load_matrices(b[j], weights + in_slab(lane % 8, lane / 8) + 8 * j * kSlab);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        ptx::load_matrices(a, rows + in_slab(lane % 16, 2 * step + lane / 16) + 16 * f * kSlab);
        if constexpr (kLayout == SlabLayout::tf32_lines) {
#pragma unroll
          for (uint32_t& value : a) value = ptx::round_to_tf32(bit_cast<float>(value));
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) ptx::mma<T>(sums[f][j], a, {b[j][2 * step], b[j][2 * step + 1]});
      }
    }
  }
};

// Exact float32, in register tiles, where products cost enough to skip them 16 rows at a time. Lanes that differ in bit
// 0 share their rows and those that differ in bit 1 their weights, which is the pattern that lets shared memory serve a
// 16-byte load in two cycles instead of four.
struct FloatProduct {
  using T = float;
  static constexpr int kStages = 3, kBlocks = 3;
  static constexpr SlabLayout kLayout = SlabLayout::floats;

  __device__ static int row() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 6); }
  __device__ static int quarter() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 2); }

  __device__ static void add(BandSums& sums, const Granule* rows, const Granule* weights, SlabExtent extent) {
    using Floats = Pack<float, 4>;
    const auto* const my_weights = reinterpret_cast<const Pack<float, 8>*>(weights) + quarter();
#pragma unroll
    for (int granule = 0; granule < kSlab; ++granule) {
      if (granule >= extent.granules) break;
      const auto* const my_rows = reinterpret_cast<const Floats*>(rows + in_slab(row(), granule));
      const auto factors = make_pack<4>([&](int k) { return my_weights[(4 * granule + k) * 4]; });
      const auto values = make_pack<2 * kFragments>([&](int r) { return my_rows[8 * r * kSlab]; });
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (!(extent.fragments >> f & 1)) continue;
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
