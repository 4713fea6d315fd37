// What the warps of the tiled kernels share: how they multiply, and how they agree on a box.
#pragma once

#include <climits>

#include "../families.cuh"
#include "geomops/core/warp.cuh"
#include "geomops/ptx/mma.cuh"
#include "window.h"

namespace geomops::correlation::lookup {

enum class Arithmetic {
  kScalar,  // without tensor cores
  kTensor,  // in 16 bits, or in TF32
  kSplit,   // float32 as two TF32 values, whose three largest products are as good as one of float32
};

// A lane's N registers of an operand of mma.
template <Arithmetic kArithmetic, int N>
struct Tf32Operand {
  uint32_t high[N], low[N];

  __device__ void set(int i, float value) {
    if constexpr (kArithmetic == Arithmetic::kSplit) {
      // Quicker than a conversion. A NaN may come out of it as 0, but then `low` is NaN.
      high[i] = (__float_as_uint(value) + (1u << 12)) & ~0u << 13;
      low[i] = __float_as_uint(value - __uint_as_float(high[i]));
    } else {
      high[i] = ptx::round_to_tf32(value);
    }
  }
};

// sums += a few steps of a product. Tensor cores truncate as they add, which would make a long float32 sum drift, so
// kSplit starts these steps from zero and adds their result in the ordinary way.
template <Arithmetic kArithmetic, int kSteps>
__device__ __forceinline__ void add_product(float (&sums)[4], const Tf32Operand<kArithmetic, 4> (&a)[kSteps],
                                            const Tf32Operand<kArithmetic, 2> (&b)[kSteps]) {
  if constexpr (kArithmetic == Arithmetic::kSplit) {
    float part[4] = {};
#pragma unroll
    for (int k = 0; k < kSteps; ++k)
      ptx::mma<float>(part, a[k].high, b[k].low), ptx::mma<float>(part, a[k].low, b[k].high);
#pragma unroll
    for (int k = 0; k < kSteps; ++k) ptx::mma<float>(part, a[k].high, b[k].high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  } else {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) ptx::mma<float>(sums, a[k].high, b[k].high);
  }
}

// Calls body with the best arithmetic for T on this chip, as a std::integral_constant. `kTuringHalf` says whether the
// kernel can use sm_75's tensor cores, which take float16 alone.
template <typename T, bool kTuringHalf, typename Body>
void with_arithmetic(const Cuda& on, bool tf32, const Body& body) {
  using Scalar = std::integral_constant<Arithmetic, Arithmetic::kScalar>;
  if constexpr (std::is_same_v<T, double>) {
    body(Scalar{});
  } else {
    if constexpr (is_built_for(75) && !(kTuringHalf && std::is_same_v<T, Half>)) {
      if (is_turing(on)) return body(Scalar{});
    }
    if constexpr (std::is_same_v<T, float>) {
      if (!tf32) return body(std::integral_constant<Arithmetic, Arithmetic::kSplit>{});
    }
    body(std::integral_constant<Arithmetic, Arithmetic::kTensor>{});
  }
}

__device__ __forceinline__ Box no_cells() { return {kFar, kFar, -kFar, -kFar}; }

__device__ __forceinline__ Box hull(const Box& a, const Box& b) {
  return {min(a.left, b.left), min(a.top, b.top), max(a.right, b.right), max(a.bottom, b.bottom)};
}

__device__ __forceinline__ Box hull_in_warp(const Box& box) {
  return {least_in_warp(box.left), least_in_warp(box.top), -least_in_warp(-box.right), -least_in_warp(-box.bottom)};
}

// The pixels that a block takes: 16 x 4 of an image, so that a row of 16-bit results is a whole sector, or 64 x 1 in
// 1-D.
struct Tile {
  static constexpr int kPixels = 64;
  int image, x, y;

  static GEOMOPS_HD int width(const Problem& problem) { return problem.flat ? 64 : 16; }
  static GEOMOPS_HD int across(const Problem& problem) {
    return problem.flat ? ceil_div(problem.width, 64) : ceil_div(problem.width, 16);
  }
  static GEOMOPS_HD int down(const Problem& problem) { return ceil_div(problem.height, 4); }
  static int64_t count(const Problem& problem) { return int64_t{problem.images} * down(problem) * across(problem); }

  __device__ Tile(const Problem& problem, unsigned number) {
    Digits<unsigned> digits{number};
    x = digits.take(across(problem)) * width(problem);
    y = digits.take(down(problem)) * 4;
    image = digits.rest;
  }

  // From a pixel's number in the tile, row by row, to its number in the image, or -1 outside.
  __device__ int pixel(const Problem& problem, int number) const {
    const int dy = problem.flat ? 0 : number / 16, dx = number - 16 * dy;
    return y + dy < problem.height && x + dx < problem.width ? (y + dy) * problem.width + x + dx : -1;
  }
};

// A load of memory that no running kernel writes.
template <typename T>
__device__ __forceinline__ T load_global(const T* address) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 16, uint4, T>>;
  return bit_cast<T>(__ldg(reinterpret_cast<const Bits*>(address)));
}

}  // namespace geomops::correlation::lookup
