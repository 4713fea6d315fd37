// Which arithmetic a call gets, from its types and the chip.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/launch.cuh"

namespace geomops::conv {

// The chip, as far as this build and this call may use it.
struct Hardware {
  int multiprocessors;
  bool has_wgmma;
  bool is_turing;  // it has tensor cores for float16 alone, and 64 KiB of shared memory
  // The A100 and its successors. They have 164 KiB of shared memory or more, and only on them do three TF32 products
  // beat one in float32.
  bool is_data_centre;
  bool is_a100;

  Hardware(const Cuda& on, int architecture) {
    const Chip& found = chip(on);
    const int capability = std::min(found.capability, architecture);
    multiprocessors = found.multiprocessors;
    has_wgmma = found.has_wgmma && architecture >= 90;
    is_turing = is_built_for(75) && std::min(found.compiled_for, architecture) < 80;
    is_data_centre = !is_turing && (capability == 80 || capability == 90 || capability / 10 == 10);
    is_a100 = capability == 80;
  }
};

enum class Arithmetic {
  plain,      // the formula itself, for float64
  registers,  // float32, in register tiles
  tensor,     // 16-bit types or TF32, on tensor cores
  split,      // float32 on tensor cores: see split.cuh
};

// Whether Arithmetic::registers is compiled for a type.
template <typename T>
constexpr bool kHasRegisterTiles = std::is_same_v<T, float> || (std::is_same_v<T, BFloat16> && is_built_for(75));

// `is_long` says whether the sums have enough terms that splitting is as exact as adding them one by one.
template <typename T>
Arithmetic arithmetic_for(const Hardware& hardware, bool tf32, bool is_long) {
  if (sizeof(T) == 8) return Arithmetic::plain;
  if (hardware.is_turing) return std::is_same_v<T, Half> ? Arithmetic::tensor : Arithmetic::registers;
  if (sizeof(T) == 2 || tf32) return Arithmetic::tensor;
  return hardware.is_data_centre && is_long ? Arithmetic::split : Arithmetic::registers;
}

// Whether tiles of 96 channels waste less than those of 128.
inline bool prefers_96(int channels) { return round_up(channels, 96) < round_up(channels, 128); }

}  // namespace geomops::conv
