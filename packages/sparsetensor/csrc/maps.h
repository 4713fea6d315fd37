// Coordinate maps: lists of distinct int32 rows (batch, axes...), each with an index that bricks.h describes.
//
// `stride` is always that of the map being made or searched, and `offsets` a flattened [taps, axes] matrix.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

using Integers = std::vector<int64_t>;

// (coordinates, slots, bricks) of a map whose rows are in spatial order.
using Derived = std::tuple<Tensor, Tensor, Tensor>;

// Each of these waits for the device.
template <typename Backend>
struct Indexing {
  // (coordinates, slots, bricks, order, unique_index, inverse): a copy of the distinct rows in order of first
  // appearance, and its index. The last two are absent if no row repeats. A negative batch index is refused unless
  // `any_batch`.
  using Inserted = std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor>;
  static Inserted insert_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride,
                                     bool any_batch);

  // (unique_index, inverse) of the rows of any int32 matrix.
  static std::tuple<Tensor, Tensor> distinct_rows(const Backend& on, const Tensor& rows);

  // The map of the rows rounded down to multiples of the stride.
  static Derived stride_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride);

  // The map of every row plus every offset or, if `on_grid`, of those sums that are multiples of the stride.
  static Derived expand_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride,
                                    const Integers& offsets, bool on_grid);
};

// A quicker stride_coordinates for the usual case, a 3-D map whose stride doubles on every axis. Here `stride` is the
// finer map's.
template <typename Backend>
struct Halving {
  // The numbers of rows and of bricks after one halving, then after two, and so on for a few. Empty unless the stride
  // is one power of two and the map lies on its grid. It waits for the device.
  static Integers count_halvings(const Backend& on, const Tensor& bricks, const Integers& stride);

  // The map at twice the stride, given those two numbers for it. It does not wait.
  static Derived halve_coordinates(const Backend& on, const Tensor& bricks, const Integers& stride, int64_t rows,
                                   int64_t families);
};

// Searches of the map whose index is (slots, bricks, order, stride). Results are int32 rows, and -1 where absent.
template <typename Backend>
struct Lookup {
  // [queries]: the row equal to each query or, if `to_cells`, to the query rounded down to the map's stride.
  static Tensor find_rows(const Backend& on, const Tensor& slots, const Tensor& bricks, const OptionalTensor& order,
                          const Integers& stride, const Tensor& queries, bool to_cells);

  // [taps, centres]: in column p, the rows at each offset from centres[centre_order[p]].
  static Tensor find_neighbours(const Backend& on, const Tensor& slots, const Tensor& bricks,
                                const OptionalTensor& order, const Integers& stride, const Tensor& centres,
                                const OptionalTensor& centre_order, const Integers& offsets);
};

}  // namespace geomops::sparsetensor
