// What both CPU kernels do before they multiply: list the pairs that a tap has in a block of positions, and copy
// their rows together. So no product is spent on an absent neighbour, and the product sees one type and layout.
#pragma once

#include <algorithm>

#include "geomops/conv/problem.h"
#include "geomops/conv/product_cpu.h"
#include "geomops/core/half.h"

namespace geomops::conv {

struct Pairs {
  // The positions in a block, and the pairs that are copied and multiplied at a time.
  static constexpr int kBlock = 512, kChunk = 96;
  int count = 0;
  int inputs[kBlock];  // input rows
  int places[kBlock];  // positions, counted from the block's first

  Pairs(const Table& table, int tap, int first, int positions) {
    for (int place = 0; place < positions; ++place) {
      const int input = table.neighbour(tap, first + place);
      inputs[count] = input, places[count] = place;
      count += input >= 0;
    }
  }
};

// A row stride for copied rows: whole cache lines, and an odd number of them, so that a column uses every cache set.
template <typename W>
int64_t spread_stride(int64_t columns) {
  constexpr int kLine = 64 / sizeof(W);
  return (ceil_div(columns, kLine) | 1) * kLine;
}

// Widens a row of `source` into panels that are `panel_stride` apart. With kPanel, that is a plain row.
template <typename T>
void copy_row(const Matrix<const T>& source, int64_t row, int columns, Wide<T>* __restrict target,
              int64_t panel_stride = kPanel<Wide<T>>) {
  constexpr int kWidth = kPanel<Wide<T>>;
  for (int first = 0; first < columns; first += kWidth, target += panel_stride) {
    const T* const values = &source(row, first);
    if (source.column_stride == 1 && first + kWidth <= columns) {
      for (int i = 0; i < kWidth; ++i) target[i] = widen(values[i]);
    } else {
      for (int i = 0; i < std::min(kWidth, columns - first); ++i) target[i] = widen(values[i * source.column_stride]);
    }
  }
}

}  // namespace geomops::conv
