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
  int count;
  int inputs[kBlock];  // input rows
  int places[kBlock];  // positions, counted from the block's first

  Pairs(const Table table, int tap, int first, int positions) {
    size_t found = 0;
    for (int place = 0; place < positions; ++place) {
      const int input = table.neighbour(tap, first + place);
      inputs[found] = input, places[found] = place;
      found += input >= 0;
    }
    count = static_cast<int>(found);
  }
};

// A row stride for copied rows: whole cache lines, and an odd number of them, so that a column uses every cache set.
template <typename W>
int64_t spread_stride(int64_t columns) {
  constexpr int kLine = 64 / sizeof(W);
  return (ceil_div(columns, kLine) | 1) * kLine;
}

template <int kLength, typename T>
void copy_run(const T* __restrict source, Wide<T>* __restrict target) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    memcpy(target, source, kLength * sizeof(T));
  } else {
    for (int i = 0; i < kLength; ++i) target[i] = widen(source[i]);
  }
}

// Widens a row of `source` into panels that are `panel_stride` apart. With kPanel, that is a plain row.
template <typename T>
void copy_row(const Matrix<const T> source, int64_t row, int columns, Wide<T>* target,
              int64_t panel_stride = kPanel<Wide<T>>) {
  constexpr int kWidth = kPanel<Wide<T>>, kRun = 8;
  int column = 0;
  const auto place = [&] { return target + size_t(column) / kWidth * panel_stride + size_t(column) % kWidth; };
  if (source.column_stride == 1) {
    for (; column + kWidth <= columns; column += kWidth) copy_run<kWidth>(&source(row, column), place());
    for (; column + kRun <= columns; column += kRun) copy_run<kRun>(&source(row, column), place());
  }
  for (; column < columns; ++column) *place() = widen(source(row, column));
}

}  // namespace geomops::conv
