#include "voxels.h"

#include "geomops/group/voxels.h"
#include "grouping.h"

namespace geomops::scatter {

template <typename Backend>
Tensor Voxels<Backend>::find_cells(const Backend& on, const Tensor& points, const VoxelSize& voxel_size,
                                   const CoorsRange& coors_range) {
  return dispatch_floating(points.dtype, "points", [&](auto type) {
    return geomops::find_cells<typename decltype(type)::type>(on, points, {voxel_size, coors_range});
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Voxels<Backend>::fill_voxels(const Backend& on, const Tensor& points,
                                                                const VoxelSize& voxel_size,
                                                                const CoorsRange& coors_range, int64_t max_points,
                                                                int64_t max_voxels) {
  const auto group = [](const Backend& on, Indices cells, int rows, const std::vector<Extent>& extents, Slot* slots,
                        int*) {
    return Grouping<Backend>::sort_rows(on, cells, rows, extents, {reinterpret_cast<int*>(slots), rows});
  };
  FilledVoxels filled = dispatch_floating(points.dtype, "points", [&](auto type) {
    using T = typename decltype(type)::type;
    return geomops::fill_voxels<T>(on, points, {voxel_size, coors_range}, max_points, max_voxels, group);
  });
  return {std::move(filled.voxels), std::move(filled.cells), std::move(filled.counts)};
}

template struct Voxels<Backend>;

}  // namespace geomops::scatter
