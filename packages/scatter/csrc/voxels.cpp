#include "voxels.h"

#include <cmath>

#include "geomops/core/map_rows.h"
#include "geomops/group/number.h"
#include "grouping.h"

namespace geomops::scatter {
namespace {

// Per axis, in x, y, z order.
struct VoxelGrid {
  float lower[3], size[3], cells[3];

  VoxelGrid(const VoxelSize& voxel_size, const CoorsRange& range) {
    for (int axis = 0; axis < 3; ++axis) {
      const float upper = static_cast<float>(range[axis + 3]);
      lower[axis] = static_cast<float>(range[axis]);
      size[axis] = static_cast<float>(voxel_size[axis]);
      cells[axis] = std::round((upper - lower[axis]) / size[axis]);
      require(size[axis] > 0 && std::isfinite(size[axis]), "voxel_size[", axis, "] is ", voxel_size[axis],
              ", expected a positive number");
      require(lower[axis] < upper && std::isfinite(upper - lower[axis]), "coors_range runs from ", lower[axis], " to ",
              upper, " on axis ", axis, ", expected finite bounds, the three lower ones first");
      require(cells[axis] < 0x1p31f, "voxel_size and coors_range give ", cells[axis], " cells on axis ", axis,
              ", expected fewer than 2^31");
    }
  }

  // In z, y, x order, as cells are.
  std::vector<Extent> extents() const {
    std::vector<Extent> all;
    for (int axis = 2; axis >= 0; --axis) all.push_back({0, std::max<int64_t>(cells[axis], 1) - 1});
    return all;
  }
};

template <typename T>
struct FindCell {
  Matrix<const T> points;
  VoxelGrid grid;
  Matrix<int> cells;

  GEOMOPS_HD void operator()(int64_t point) const {
    Wide<T> cell[3];
    bool kept = true;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      // A true division: multiplying by a reciprocal would move points that lie on a cell's face.
      cell[axis] = std::floor((widen(points(point, axis)) - grid.lower[axis]) / grid.size[axis]);
      kept &= cell[axis] >= 0 && cell[axis] < grid.cells[axis];
    }
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) cells(point, 2 - axis) = kept ? static_cast<int>(cell[axis]) : -1;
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
  int max_points;
  Matrix<int> coors;
  int* num_points;

  GEOMOPS_HD void operator()(int64_t voxel) const {
    const int group = group_of_voxel[voxel], point = segments.slots[segments.starts[group]].row;
    for (int axis = 0; axis < 3; ++axis) coors(voxel, axis) = cells(point, axis);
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

}  // namespace

template <typename Backend>
Tensor Voxels<Backend>::find_cells(const Backend& on, const Tensor& points, const VoxelSize& voxel_size,
                                   const CoorsRange& coors_range) {
  require(points.shape.axes == 2 && points.columns() >= 3, "points has shape ", points.shape,
          ", expected [N, F], F >= 3");
  const VoxelGrid grid(voxel_size, coors_range);
  return dispatch_floating(points.dtype, "points", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor cells = empty(on, Dtype::int32, {points.rows(), 3});
    parallel_for(on, points.rows(), FindCell<T>{points.matrix<const T>(), grid, cells.matrix<int>()});
    return cells;
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Voxels<Backend>::fill_voxels(const Backend& on, const Tensor& points,
                                                                const VoxelSize& voxel_size,
                                                                const CoorsRange& coors_range, int64_t max_points,
                                                                int64_t max_voxels) {
  const int rows = checked_count(points.rows(), "points"), features = checked_count(points.columns(), "features");
  const int places = checked_count(max_points, "points in a voxel (max_points)");
  require(max_voxels >= 0, "max_voxels is ", max_voxels, ", expected -1 or more");
  const Tensor cells = find_cells(on, points, voxel_size, coors_range);
  const Scratch<int> layout(on, Layout::length(rows, rows)), marks(on, rows);
  zero(on, marks.data(), rows);
  const std::vector<Extent> extents = VoxelGrid(voxel_size, coors_range).extents();
  const Segments segments =
      Grouping<Backend>::sort_rows(on, cells.indices("cells"), rows, extents, {layout.data(), rows});

  parallel_for(on, segments.groups, MarkFirstPoint{segments, marks.data()});
  const Scratch<int> group_of_voxel(on, segments.groups);
  number_marked(on, rows, NumberVoxels{marks.data(), group_of_voxel.data()}, nullptr);
  const int64_t count = std::min<int64_t>(segments.groups, max_voxels);
  Tensor voxels = empty(on, points.dtype, {count, places, features});
  dispatch_floating(points.dtype, "points", [&](auto type) {
    using T = typename decltype(type)::type;
    const StorePoint<T> body{segments, group_of_voxel.data(), points.matrix<const T>(), places};
    const Matrix<T> out{voxels.as<T>(), features};
    map_rows(on, count * places, RowWidth<T>(features, body.points, out), body, out);
  });
  Tensor coors = empty(on, Dtype::int32, {count, 3}), num_points = empty(on, Dtype::int32, {count});
  parallel_for(on, count,
               DescribeVoxel{segments, group_of_voxel.data(), cells.matrix<const int>(), places, coors.matrix<int>(),
                             num_points.as<int>()});
  return {std::move(voxels), std::move(coors), std::move(num_points)};
}

template struct Voxels<Backend>;

}  // namespace geomops::scatter
