// Finding the node that holds a cell or a position.
//
// A walk from the root makes three scattered loads a level, and those bound its speed. So for many queries a first
// pass makes a Shortcut, in which a level takes one load and the top levels take one together.
#include <cmath>

#include "batch.h"
#include "cells.h"

namespace geomops::spc {
namespace {

template <typename T>
struct Positions {
  Matrix<const T> coords;
  T cells_per_unit;

  // Rounds as quantize_points does, in which only the addition is inexact.
  GEOMOPS_HD int cell(T coordinate) const {
    const T scaled = (coordinate + 1) * cells_per_unit;
    return scaled >= 0 && scaled < 2 * cells_per_unit ? static_cast<int>(scaled) : -1;
  }
  GEOMOPS_HD Cell operator[](int64_t i) const { return {cell(coords(i, 0)), cell(coords(i, 1)), cell(coords(i, 2))}; }
};

// The lone byte 0 is as deep as anyone asks.
GEOMOPS_HD void require_depth(const Octree& octree, int level) {
  if (level == 0 || octree.size == 0 || (octree.size == 1 && octree.bytes[0] == 0)) return;
  const Range parents = measure_level(octree, level - 1);
  require_data(parents.begin < parents.end && parents.end <= octree.size,
               "level is beyond the octree's last, or the octree is cut short");
}

struct Walk {
  Octree octree;
  int level;

  GEOMOPS_HD void operator()(Cell cell, int64_t* out) const {
    *out = octree.size > 0 && cell.is_in_grid(level) ? octree.find(cell, level) : -1;
  }
  GEOMOPS_HD int columns() const { return 1; }
};

struct WalkWithParents {
  Octree octree;
  int level;

  GEOMOPS_HD void operator()(Cell cell, int64_t* out) const {
    int node = octree.size > 0 && cell.is_in_grid(level) ? 0 : -1;
    *out++ = node;
    for (int above = level - 1; above >= 0; --above) {
      if (node >= 0) node = octree.children(node)[cell.octant(above)];
      *out++ = node;
    }
  }
  GEOMOPS_HD int columns() const { return level + 1; }
};

struct alignas(8) PackedChildren : Children {};

struct Shortcut {
  static constexpr int kMaxGridLevel = 6, kLeastQueries = 1 << 15;
  Octree octree;
  int level, grid_level;
  PackedChildren* of_nodes;
  PackedChildren* of_grid;  // for every cell of grid_level, with no bits where there is no node

  GEOMOPS_HD int grid_size() const { return 1 << 3 * grid_level; }

  GEOMOPS_HD void operator()(Cell cell, int64_t* out) const {
    int node = -1;
    if (cell.is_in_grid(level)) {
      int above = level - grid_level;
      const Cell top = ancestor(cell, above);
      PackedChildren children = of_grid[(top.x << grid_level | top.y) << grid_level | top.z];
      while ((node = children[cell.octant(--above)]) >= 0 && above > 0) {
        require_data(node < octree.size, "level is beyond the octree's last, or the octree is cut short");
        children = of_nodes[node];
      }
    }
    *out = node;
  }
  GEOMOPS_HD int columns() const { return 1; }
};

struct MakeShortcut : Shortcut {
  GEOMOPS_HD void operator()(int64_t task) const {
    if (task >= grid_size()) {
      const int node = static_cast<int>(task - grid_size());
      of_nodes[node] = {octree.children(node)};
      return;
    }
    const int at = static_cast<int>(task), last = (1 << grid_level) - 1;
    const int node = octree.find({at >> 2 * grid_level, at >> grid_level & last, at & last}, grid_level);
    of_grid[at] = {node < 0 ? Children{} : octree.children(node)};
  }
};

// The first thread also checks the depth, so that a wrong level is refused whatever the queries find.
template <typename Coords, typename Search>
struct Query {
  Coords coords;
  Search search;
  int64_t count;
  int64_t* out;

  GEOMOPS_HD void operator()(int64_t i) const {
    if (i == 0) require_depth(search.octree, search.level);
    if (i < count) search(coords[i], out + i * search.columns());
  }
};

template <typename Backend, typename Search>
void run(const Backend& on, const Tensor& coords, const Search& search, int64_t* out) {
  const auto run_on = [&](const auto& cells) {
    const int64_t count = coords.rows();
    parallel_for(on, std::max<int64_t>(count, 1),
                 Query<std::decay_t<decltype(cells)>, Search>{cells, search, count, out});
  };
  const float cells_per_unit = std::ldexp(1.f, search.level - 1);
  if (coords.dtype == Dtype::float32) return run_on(Positions<float>{coords.matrix<const float>(), cells_per_unit});
  if (coords.dtype == Dtype::float64) return run_on(Positions<double>{coords.matrix<const double>(), cells_per_unit});
  run_on(Cells(coords, "query_coords"));
}

}  // namespace

template <typename Backend>
Tensor Queries<Backend>::query(const Backend& on, const Tensor& octree, const Tensor& exsum, const Tensor& coords,
                               int level, bool with_parents) {
  const Octree tree = view_octree(octree, exsum);
  checked_level(level);
  require(coords.shape.axes == 2 && coords.shape[1] == 3, "query_coords has shape ", coords.shape, ", expected [n, 3]");
  const int64_t count = coords.rows();
  Tensor out = empty(on, Dtype::int64, with_parents ? Shape{count, level + 1} : Shape{count});
  if (with_parents) {
    run(on, coords, WalkWithParents{tree, level}, out.as<int64_t>());
  } else if (level == 0 || tree.size == 0 || count < std::max(+Shortcut::kLeastQueries, tree.size / 4)) {
    run(on, coords, Walk{tree, level}, out.as<int64_t>());
  } else {
    const int grid_level = std::min({level - 1, +Shortcut::kMaxGridLevel, count_digits(count / 2) - 1});
    const int64_t entries = tree.size + (int64_t{1} << 3 * grid_level);
    const Scratch<PackedChildren> memory(on, entries);
    const Shortcut shortcut{tree, level, grid_level, memory.data(), memory.data() + tree.size};
    parallel_for(on, entries, MakeShortcut{shortcut});
    run(on, coords, shortcut, out.as<int64_t>());
  }
  return out;
}

template struct Queries<Backend>;

}  // namespace geomops::spc
