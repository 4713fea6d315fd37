// Hard voxelization: points are grouped by their cell in a grid, and the first voxels keep their first points.
// A point's first columns are its position, (x, y, z), and a cell lists the axes in reverse, (z, y, x).
#pragma once

#include <cmath>
#include <vector>

#include "geomops/core/map_rows.h"
#include "geomops/group/extent.h"
#include "geomops/group/number.h"
#include "geomops/group/segments.h"

namespace geomops {

struct VoxelGrid {
  static constexpr int kMaxAxes = 4;
  int axes;
  float lower[kMaxAxes] = {}, size[kMaxAxes] = {}, cells[kMaxAxes] = {};

  // `range` is the lower bounds, then the upper.
  template <typename Sizes, typename Bounds>
  VoxelGrid(const Sizes& voxel_size, const Bounds& range) : axes(static_cast<int>(voxel_size.size())) {
    require(axes >= 1 && axes <= kMaxAxes && range.size() == 2 * voxel_size.size(), "voxel_size has ", axes,
            " values and coors_range ", range.size(), ", expected 1 to ", +kMaxAxes, " and twice as many");
    for (int axis = 0; axis < axes; ++axis) {
      const float upper = static_cast<float>(range[axis + axes]);
      lower[axis] = static_cast<float>(range[axis]);
      size[axis] = static_cast<float>(voxel_size[axis]);
      cells[axis] = std::round((upper - lower[axis]) / size[axis]);
      require(size[axis] > 0 && std::isfinite(size[axis]), "voxel_size[", axis, "] is ", voxel_size[axis],
              ", expected a positive number");
      require(lower[axis] < upper && std::isfinite(upper - lower[axis]), "coors_range runs from ", lower[axis], " to ",
              upper, " on axis ", axis, ", expected finite bounds, the lower ones first");
      require(cells[axis] < 0x1p31f, "voxel_size and coors_range give ", cells[axis], " cells on axis ", axis,
              ", expected fewer than 2^31");
    }
  }

  std::vector<Extent> extents() const {
    std::vector<Extent> all;
    for (int axis = axes - 1; axis >= 0; --axis) all.push_back({0, std::max<int64_t>(cells[axis], 1) - 1});
    return all;
  }
};

// Voxels come in order of their first points, and their unused places hold 0.
struct FilledVoxels {
  Tensor voxels, cells, counts;  // [voxels, max_points, features], int32 [voxels, axes] and int32 [voxels]
  Segments segments;             // all the points by cell, with those of the voxels past the limit
  Scratch<int> group_of_voxel, layout;
};

namespace detail {

template <typename T>
struct FindCell {
  Matrix<const T> points;
  VoxelGrid grid;
  Matrix<int> cells;

  GEOMOPS_HD void operator()(int64_t point) const {
    Wide<T> cell[VoxelGrid::kMaxAxes] = {};
    bool kept = true;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < VoxelGrid::kMaxAxes; ++axis) {
      if (axis >= grid.axes) continue;
      // A true division: multiplying by a reciprocal would move points that lie on a cell's face.
      cell[axis] = std::floor((widen(points(point, axis)) - grid.lower[axis]) / grid.size[axis]);
      kept &= cell[axis] >= 0 && cell[axis] < grid.cells[axis];
    }
    GEOMOPS_UNROLL
    for (int axis = 0; axis < VoxelGrid::kMaxAxes; ++axis) {
      if (axis < grid.axes) cells(point, grid.axes - 1 - axis) = kept ? static_cast<int>(cell[axis]) : -1;
    }
  }
};

// Voxels are numbered by their first points. Each of those is marked with its group's number plus 1.
struct MarkFirstPoint {
  Segments segments;
  int* marks;

  GEOMOPS_HD void operator()(int64_t group) const {
    marks[segments.slots[segments.starts[group]].row] = static_cast<int>(group) + 1;
  }
};

struct NumberVoxels {
  const int* marks;
  int* group_of_voxel;

  GEOMOPS_HD bool marked(int point) const { return marks[point] != 0; }
  GEOMOPS_HD void visit(int point, bool first, int voxel) const {
    if (first) group_of_voxel[voxel] = marks[point] - 1;
  }
};

struct DescribeVoxel {
  Segments segments;
  const int* group_of_voxel;
  Matrix<const int> cells;
  int axes, max_points;
  Matrix<int> coors;
  int* num_points;

  GEOMOPS_HD void operator()(int64_t voxel) const {
    const int group = group_of_voxel[voxel], point = segments.slots[segments.starts[group]].row;
    for (int axis = 0; axis < axes; ++axis) coors(voxel, axis) = cells(point, axis);
    num_points[voxel] = std::min(segments.size(group), max_points);
  }
};

// A row of the result is one place in one voxel.
template <typename T>
struct StorePoint {
  Segments segments;
  const int* group_of_voxel;
  Matrix<const T> points;
  int max_points;

  template <typename Columns>
  GEOMOPS_HD Pack<T, Columns::kCount> operator()(int64_t row, const Columns& columns) const {
    const int group = group_of_voxel[row / max_points], place = static_cast<int>(row % max_points);
    if (place >= segments.size(group)) return {};
    return columns.load(points, segments.slots[segments.starts[group] + place].row);
  }
};

}  // namespace detail

// int32 [points, axes]: each point's cell, or all -1. T is the points' type.
template <typename T, typename Backend>
Tensor find_cells(const Backend& on, const Tensor& points, const VoxelGrid& grid) {
  require(points.shape.axes == 2 && points.columns() >= grid.axes, "points has shape ", points.shape,
          ", expected [N, F], F >= ", grid.axes);
  Tensor cells = empty(on, Dtype::int32, {points.rows(), grid.axes});
  parallel_for(on, points.rows(), detail::FindCell<T>{points.matrix<const T>(), grid, cells.matrix<int>()});
  return cells;
}

// `group` is the package's own instance of group_by_rows, so that the sort is compiled once. It waits for the device.
template <typename T, typename Backend, typename Group>
FilledVoxels fill_voxels(const Backend& on, const Tensor& points, const VoxelGrid& grid, int64_t max_points,
                         int64_t max_voxels, const Group& group) {
  const int rows = checked_count(points.rows(), "points"), features = checked_count(points.columns(), "features");
  const int places = checked_count(max_points, "points in a voxel (max_points)");
  require(max_voxels >= 0, "max_voxels is ", max_voxels, ", expected -1 or more");
  const Tensor cells = find_cells<T>(on, points, grid);
  Scratch<int> layout(on, int64_t{rows} * 3 + 1);
  const Scratch<int> marks(on, rows);
  zero(on, marks.data(), rows);
  const Segments segments = group(on, cells.indices("cells"), rows, grid.extents(),
                                  reinterpret_cast<Slot*>(layout.data()), layout.data() + int64_t{rows} * 2);

  parallel_for(on, segments.groups, detail::MarkFirstPoint{segments, marks.data()});
  Scratch<int> group_of_voxel(on, segments.groups);
  number_marked(on, rows, detail::NumberVoxels{marks.data(), group_of_voxel.data()}, nullptr);

  const int64_t count = std::min<int64_t>(segments.groups, max_voxels);
  Tensor voxels = empty(on, points.dtype, {count, places, features});
  const detail::StorePoint<T> store{segments, group_of_voxel.data(), points.matrix<const T>(), places};
  const Matrix<T> out{voxels.as<T>(), features};
  map_rows(on, count * places, RowWidth<T>(features, store.points, out), store, out);
  Tensor coors = empty(on, Dtype::int32, {count, grid.axes}), counts = empty(on, Dtype::int32, {count});
  parallel_for(on, count,
               detail::DescribeVoxel{segments, group_of_voxel.data(), cells.matrix<const int>(), grid.axes, places,
                                     coors.matrix<int>(), counts.as<int>()});
  return {std::move(voxels), std::move(coors),          std::move(counts),
          segments,          std::move(group_of_voxel), std::move(layout)};
}

}  // namespace geomops
