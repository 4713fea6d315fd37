// Rows on a bounded grid. `coordinates` is int32 [rows, 1 + axes], batch first, with 1 to 4 axes except for `Dense`.
// A kernel's taps are numbered with the last axis fastest. No memory grows with the grid, other than a dense result's.
#pragma once

#include <tuple>

#include "geomops/group/extent.h"
#include "geomops/group/segments.h"
#include "maps.h"

namespace geomops::sparsetensor {

template <typename Backend>
struct Grids {
  // (outputs, neighbours [taps, outputs]) of a window over distinct rows. Input i lies under tap t of output o if
  // i = o * stride - padding + t * dilation or, if `transposed`, with i and o swapped. The outputs are the cells of
  // `shape`, which starts with the batch size, that have an input, in ascending order. It waits for the device.
  static std::tuple<Tensor, Tensor> slide_window(const Backend& on, const Tensor& coordinates, const Integers& shape,
                                                 const Integers& size, const Integers& stride, const Integers& padding,
                                                 const Integers& dilation, bool transposed);

  // [taps, rows]: the rows, or -1, under a kernel that is centred on each row. Rows must be distinct and ascending.
  static Tensor search_neighbours(const Backend& on, const Tensor& coordinates, const Integers& size,
                                  const Integers& dilation);

  // group_by_rows, for the other topics, so that it is compiled once.
  static Segments sort_rows(const Backend& on, Indices matrix, int rows, const std::vector<Extent>& extents,
                            Slot* slots, int* starts);
};

// Between rows and planes, [batch, channels, cells].
template <typename Backend>
struct Dense {
  // (row_of_cell, cell_of_row): int32 [batch, cells], the first row in each cell or -1, and int64 [rows].
  static std::tuple<Tensor, Tensor> place_rows(const Backend& on, const Tensor& coordinates, const Integers& shape);
  // Each element is written once.
  static Tensor to_planes(const Backend& on, const Tensor& rows, const Tensor& row_of_cell);
  // The transpose, from planes of any strides. A row that is not the first of its cell gets 0.
  static Tensor from_planes(const Backend& on, const Tensor& planes, const Tensor& row_of_cell,
                            const Tensor& cell_of_row);
};

template <typename Backend>
struct Voxels {
  // The (voxels, cells, counts) of group/voxels.h for float32 points, and int64 ids: each point's voxel, even a full
  // one, or -1. `with_means` pads a voxel with its points' mean. A `serial` call starts no CPU threads, and so is safe
  // in any forked process.
  using Filled = std::tuple<Tensor, Tensor, Tensor, OptionalTensor>;
  static Filled fill_voxels(const Backend& on, const Tensor& points, const std::vector<double>& voxel_size,
                            const std::vector<double>& coors_range, int64_t max_points, int64_t max_voxels,
                            bool with_means, bool with_ids, bool serial);
};

}  // namespace geomops::sparsetensor
