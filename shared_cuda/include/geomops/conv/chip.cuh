// Which family of kernels a call gets.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/launch.cuh"

namespace geomops::conv {

enum class TensorCores { none, mma, wgmma };

inline TensorCores tensor_cores(const Cuda& on, const Allowance& allowed) {
  const Chip& found = chip(on);
  const int architecture = std::min(found.compiled_for, allowed.architecture);
  // Code for sm_90 is always built as sm_90a. PTX, which a later chip would run, has no wgmma.
  if (architecture == 90 && found.capability == 90) return TensorCores::wgmma;
  return architecture >= 80 ? TensorCores::mma : TensorCores::none;
}

}  // namespace geomops::conv
