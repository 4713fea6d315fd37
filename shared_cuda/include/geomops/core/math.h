// Small arithmetic for host and device.
#pragma once

#include <cstdint>
#include <cstring>

#include "geomops/core/macros.h"

namespace geomops {

template <typename A, typename B>
GEOMOPS_HD constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
GEOMOPS_HD constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Share {
  int begin, end;
};

// Part `part` of `count` items that are cut into `parts` equal runs of whole units. The last few may be short or empty.
GEOMOPS_HD Share share_of(int count, int parts, int part, int unit) {
  const int64_t length = round_up(ceil_div(uint32_t(count), uint32_t(parts)), uint32_t(unit));
  const auto start = [=](int64_t number) {
    return number * length < count ? static_cast<int>(number * length) : count;
  };
  return {start(part), start(part + 1)};
}

// The number of bits that hold `value`.
constexpr int bit_width(uint64_t value) {
  int bits = 0;
  for (; value != 0; value >>= 1) ++bits;
  return bits;
}

template <typename Integer>
GEOMOPS_HD int count_bits(Integer bits) {
#ifdef __CUDA_ARCH__
  return sizeof(bits) > 4 ? __popcll(bits) : __popc(bits);
#else
  return sizeof(bits) > 4 ? __builtin_popcountll(bits) : __builtin_popcount(bits);
#endif
}

template <typename To, typename From>
GEOMOPS_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace geomops
