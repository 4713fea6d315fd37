// decay(x) is exp(x), for an x that is not above 0.
#pragma once

#include <cmath>
#include <cstdint>

#include "geomops/core/math.h"

namespace geomops::scatter {

template <typename Value>
GEOMOPS_HD Value decay(Value x) {
  return std::exp(x);
}

#ifndef __CUDACC__

// A call of the library's function would keep the host compiler from vectorising a loop. This is 2^n * exp(r), where
// r = x - n * log(2) is small enough for seven terms of the series.
inline float decay(float x) {
  constexpr float kUnderflow = -104, kLog2E = 1.44269504f;
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;  // n * kLog2High is exact
  constexpr float kRounder = 0x1.8p23f;  // added to a number, it leaves the nearest integer in the low bits
  const float kept = x < kUnderflow ? 0 : x, rounded = kept * kLog2E + kRounder, n = rounded - kRounder;
  const float r = kept - n * kLog2High - n * kLog2Low;
  const float tail = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))));
  // 2^n may be subnormal, so it is applied as 2^(n + 64) and 2^-64.
  const float scale = bit_cast<float>((bit_cast<uint32_t>(rounded) + 127 + 64) << 23);
  return (1 + (r + r * r * tail)) * scale * (x < kUnderflow ? 0 : 0x1p-64f);
}

#endif

}  // namespace geomops::scatter
