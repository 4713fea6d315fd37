// The choice between reduce_segments(), which needs its rows sorted, and accumulate(), which does not.
#pragma once

#include <algorithm>
#include <cstdint>

#include "geomops/core/tensor.h"

namespace geomops {

inline bool should_sort(Device device, int64_t rows, int64_t groups, int64_t columns) {
  // Sorting buys threads, which only wide rows repay. The choice ignores their number, so the bits do too.
  if (!device.is_cuda()) return columns >= 16 && rows * columns > 1 << 20;
  // In units of one atomic addition: sorting costs 24 a row and 16 million (30 microseconds) to start, and
  // additions to one group queue up, at about 500 each.
  return rows * (columns - 24) + 500 * rows / std::max<int64_t>(groups, 1) > 16'000'000 || host::is_deterministic();
}

}  // namespace geomops
