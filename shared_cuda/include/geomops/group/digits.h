// How a radix sort cuts its keys: as few passes as the widest digit allows, all of one width.
#pragma once

#include <algorithm>
#include <cstdint>

#include "geomops/core/math.h"

namespace geomops {

struct Digits {
  static constexpr int kMinBits = 5;  // a warp's worth of bins
  int passes, bits;

  Digits(int key_bits, int max_bits)
      : passes(std::max(1, ceil_div(key_bits, max_bits))), bits(std::max(kMinBits, ceil_div(key_bits, passes))) {}

  GEOMOPS_HD int bins() const { return 1 << bits; }
  GEOMOPS_HD int of(uint32_t key, int pass) const { return key >> pass * bits & (bins() - 1); }
};

}  // namespace geomops
