// Entry points that show the shared headers to the tests, with no op package in between.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"

namespace geomops::probe {

template <typename Backend>
struct Probe {
  // The dtype's name, the shape, the strides and the address.
  static std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, uintptr_t> describe(const Backend& on,
                                                                                                 const Tensor& tensor);
  // Converts a floating matrix to the dtype of `like`, by way of float32.
  static Tensor convert(const Backend& on, const Tensor& matrix, const Tensor& like);
  // The sorted [N, 2] pairs of key and row.
  static Tensor sort(const Backend& on, const Tensor& keys, uint32_t largest_key);
  // How many non-zero entries precede each, and their total.
  static std::tuple<Tensor, int> number(const Backend& on, const Tensor& marks);
  // The [N, 2] slots of equal rows, and the number of groups.
  static std::tuple<Tensor, int> group_rows(const Backend& on, const Tensor& matrix);
  // For each group and column of an int32 matrix, h = 31 * h + value over its rows modulo 2^32, plus its size. Unlike
  // a sum, this shows any row that is merged out of order. An index of `groups` drops the row.
  static Tensor hash_groups(const Backend& on, const Tensor& values, const Tensor& index, int groups);
};

}  // namespace geomops::probe
