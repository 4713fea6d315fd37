// From points to the cells of a grid. `voxel_size` is (x, y, z); `coors_range` is the lower bounds, then the upper.
#pragma once

#include <array>
#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::scatter {

using VoxelSize = std::array<double, 3>;
using CoorsRange = std::array<double, 6>;

template <typename Backend>
struct Voxels {
  // Each point's (z, y, x) cell, or (-1, -1, -1).
  static Tensor find_cells(const Backend& on, const Tensor& points, const VoxelSize& voxel_size,
                           const CoorsRange& coors_range);
  // The first points of the first voxels, their cells, and how many points each holds.
  static std::tuple<Tensor, Tensor, Tensor> fill_voxels(const Backend& on, const Tensor& points,
                                                        const VoxelSize& voxel_size, const CoorsRange& coors_range,
                                                        int64_t max_points, int64_t max_voxels);
};

}  // namespace geomops::scatter
