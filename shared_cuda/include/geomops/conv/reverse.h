// Swaps a table's inputs and outputs under each tap. No input row may occur twice under one tap.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

namespace geomops::conv {
namespace detail {

struct ClearColumn {
  int* reversed;
  const int* order;
  int* position_of;
  int taps, rows;

  GEOMOPS_HD void operator()(int64_t position) const {
    for (int tap = 0; tap < taps; ++tap) reversed[int64_t{tap} * rows + position] = -1;
    if (order) position_of[checked_index(order[position], rows, "input_order", position)] = static_cast<int>(position);
  }
};

struct ReverseColumn {
  Table table;
  const int* position_of;
  int* reversed;
  int input_rows;

  GEOMOPS_HD void operator()(int64_t position) const {
    const int row = table.row(position);
    for (int tap = 0; tap < table.taps; ++tap) {
      const int input = table.neighbour(tap, position);
      if (input < 0) continue;
      checked_index(input, input_rows, "neighbours", position);
      reversed[int64_t{tap} * input_rows + (position_of ? position_of[input] : input)] = row;
    }
  }
};

}  // namespace detail

// Fills reversed[taps][input_rows], whose columns come in `input_order` unless that is null.
template <typename Backend>
void reverse(const Backend& on, const Table& table, int input_rows, const int* input_order, int* reversed) {
  const Scratch<int> position_of(on, input_order ? input_rows : 0);
  parallel_for(on, input_rows, detail::ClearColumn{reversed, input_order, position_of.data(), table.taps, input_rows});
  parallel_for(on, table.rows, detail::ReverseColumn{table, position_of.data(), reversed, input_rows});
}

}  // namespace geomops::conv
