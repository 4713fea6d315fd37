// Pools a stored volume from one level to the next.
#pragma once

#include "../geometry.h"
#include "problem.h"

namespace geomops::correlation::lookup {

// An item is one cell of the coarser level, for a few pixels, which share the cost of finding it.
template <typename T>
struct PoolVolume {
  static constexpr int kPixels = 4;
  T* volume;
  int64_t pixels, columns;
  Level fine, coarse;
  bool flat;

  int64_t items() const { return ceil_div(pixels, kPixels) * coarse.padded_cells(); }

  GEOMOPS_HD void operator()(int64_t number) const {
    Digits<uint64_t> digits{uint64_t(number)};
    const int cell = digits.take(coarse.padded_cells()), y = cell / coarse.width, x = cell - y * coarse.width;
    const int64_t first = digits.rest * kPixels;
    const int below = flat ? 0 : fine.width;  // a flat level counts its one row twice
    T means[kPixels];
    GEOMOPS_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      const int64_t pixel = first + k < pixels ? first + k : first;
      const T* corner = volume + pixel * columns + (y < coarse.height ? fine.cell(2 * y, 2 * x) : fine.start);
      means[k] = ((corner[0] + corner[1]) + (corner[below] + corner[below + 1])) / 4;
    }
    GEOMOPS_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      if (first + k < pixels) volume[(first + k) * columns + coarse.start + cell] = y < coarse.height ? means[k] : 0;
    }
  }
};

}  // namespace geomops::correlation::lookup
