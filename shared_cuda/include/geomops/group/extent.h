// Bounds on the values in a column of keys, both included.
#pragma once

#include <cstdint>

namespace geomops {

struct Extent {
  int64_t low, high;
};

}  // namespace geomops
