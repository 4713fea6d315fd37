// The two 16-bit floating types. They only store: arithmetic happens in Wide<T>, reached by widen().
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/math.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace geomops {

// The host conversions select instead of branching, so that loops over them vectorise.
struct Half {
  uint16_t bits;

  Half() = default;

  GEOMOPS_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t raw = bit_cast<uint32_t>(value), size = raw & 0x7fffffff;
    // Floats from 0.5 to 1 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = size < 113u << 23 ? subnormal : normal;
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = uint16_t((raw >> 16 & 0x8000) | (size < 143u << 23 ? finite : beyond));
#endif
  }

  GEOMOPS_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t size = bits & 0x7fffu;
    const uint32_t subnormal = bit_cast<uint32_t>(float(int(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
    return bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  GEOMOPS_HD explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800  // before that there is no instruction, and CUDA's own function branches
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t raw = bit_cast<uint32_t>(value);
    bits = uint16_t(value != value ? 0x7fc0 : (raw + 0x7fff + (raw >> 16 & 1)) >> 16);
#endif
  }

  GEOMOPS_HD explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// The type that sums of T run in.
template <typename T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <typename T>
GEOMOPS_HD Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

}  // namespace geomops
