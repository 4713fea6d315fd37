// From cells to their places in Morton order or in a dense grid, and back.
#include "batch.h"
#include "cells.h"

namespace geomops::spc {
namespace {

struct Encode {
  Cells cells;
  int64_t* codes;

  GEOMOPS_HD void operator()(int64_t i) const { codes[i] = wrapped_morton(cells[i], kMaxLevel); }
};

struct Decode {
  Indices codes;
  StoredCell* cells;

  GEOMOPS_HD void operator()(int64_t i) const {
    cells[i] = from_morton(codes(i) & ((int64_t{1} << 3 * kMaxLevel) - 1));
  }
};

struct GridItem {
  int first_node;
  LevelRows rows;
};

struct PlaceInGrid {
  Uploaded<GridItem> items;
  Cells hierarchies;
  int level;
  Matrix<int64_t> out;

  GEOMOPS_HD void operator()(int64_t row) const {
    const int number = items.last_up_to(row, [](const GridItem& item) { return item.rows.first_row; });
    const GridItem item = items[number];
    const int node = item.first_node + item.rows.index_of(row);
    const Cell cell = hierarchies[node];
    require_data(
        cell.is_in_grid(level) && (row == item.rows.first_row || to_morton(hierarchies[node - 1]) < to_morton(cell)),
        "a level of point_hierarchies is not distinct cells of its grid in Morton order");
    out(0, row) = number;
    out(1, row) = (int64_t{cell.x} << level | cell.y) << level | cell.z;
  }
};

}  // namespace

template <typename Backend>
Tensor Places<Backend>::points_to_morton(const Backend& on, const Tensor& points) {
  const Cells cells(points, "points");
  Tensor codes = empty(on, Dtype::int64, {cells.size()});
  parallel_for(on, cells.size(), Encode{cells, codes.as<int64_t>()});
  return codes;
}

template <typename Backend>
Tensor Places<Backend>::morton_to_points(const Backend& on, const Tensor& morton) {
  require_axes(morton, "morton", 1);
  Tensor points = empty(on, Dtype::int16, {morton.rows(), 3});
  parallel_for(on, morton.rows(), Decode{morton.indices("morton"), points.as<StoredCell>()});
  return points;
}

template <typename Backend>
Tensor Places<Backend>::grid_places(const Backend& on, const Tensor& point_hierarchies, const Integers& starts,
                                    int depth, int level) {
  const Cells hierarchies(point_hierarchies, "point_hierarchies");
  const Batch batch(starts, depth);
  batch.require_level(level);
  batch.require_nodes(hierarchies.size());
  std::vector<GridItem> items;
  LevelRows rows{};
  for (const Item& item : batch.items) items.push_back({item.first_node, rows = rows.next(item, level)});
  const Upload<GridItem> upload(on, items);
  Tensor out = empty(on, Dtype::int64, {2, rows.end_row()});
  parallel_for(on, rows.end_row(), PlaceInGrid{upload.view(), hierarchies, level, out.matrix<int64_t>()});
  return out;
}

template struct Places<Backend>;

}  // namespace geomops::spc
