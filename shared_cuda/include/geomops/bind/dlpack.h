// The parts of DLPack's C exchange interface (major version 1) that read a tensor and the current stream.
// These layouts are an ABI: torch 2.11 and later publish the table as Tensor.__dlpack_c_exchange_api__.
#pragma once

#include <cstdint>

#include "geomops/core/dtype.h"

namespace geomops::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2, kPinnedCpu = 3;

struct View {
  void* data;
  int32_t device_type, device_index;
  int32_t axes;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
};

// The functions return 0, or set a Python exception.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*view)(void* object, View* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

inline Dtype dtype_of(const View& view) {
  constexpr uint8_t kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBool = 6;
  // In the order of Dtype.
  constexpr uint8_t kTypes[][2] = {{kFloat, 16}, {kBrainFloat, 16}, {kFloat, 32}, {kFloat, 64}, {kUnsigned, 8},
                                   {kInt, 8},    {kInt, 16},        {kInt, 32},   {kInt, 64},   {kBool, 8}};
  for (int i = 0; i < static_cast<int>(Dtype::other); ++i) {
    if (view.type_code == kTypes[i][0] && view.type_bits == kTypes[i][1]) return static_cast<Dtype>(i);
  }
  return Dtype::other;
}

}  // namespace geomops::dlpack
