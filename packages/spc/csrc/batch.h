// Pyramids, and where each octree of a batch lies in the concatenated arrays.
#pragma once

#include "octree.h"
#include "structure.h"
#include "transfer.h"

namespace geomops::spc {

// Each level's first point index. The total fills the rest.
struct Levels {
  int starts[kMaxLevel + 2];

  GEOMOPS_HD int size(int level) const { return starts[level + 1] - starts[level]; }
  GEOMOPS_HD int total() const { return starts[kMaxLevel + 1]; }

  // The level of a point index below the total.
  GEOMOPS_HD int level_of(int node) const {
    int level = 0;
    GEOMOPS_UNROLL
    for (int i = 1; i <= kMaxLevel; ++i) level += node >= starts[i];
    return level;
  }
};

inline Levels read_levels(const int64_t* starts, int depth) {
  Levels levels;
  for (int i = 0; i < kMaxLevel + 2; ++i) {
    levels.starts[i] = checked_count(starts[std::min(i, depth + 1)], "nodes");
    require(i == 0 ? starts[0] == 0 : levels.size(i - 1) >= 0, "a pyramid's running totals must ascend from 0");
  }
  return levels;
}

inline void write_pyramid(const Levels& levels, int depth, int* pyramid) {
  for (int level = 0; level <= depth + 1; ++level) {
    pyramid[level] = level <= depth ? levels.size(level) : 0;
    pyramid[depth + 2 + level] = levels.starts[level];
  }
}

struct Item {
  Levels levels;
  int first_byte, first_node;
};

struct Batch {
  std::vector<Item> items;
  int depth, bytes = 0, nodes = 0;

  Batch(const Integers& starts, int depth) : depth(checked_level(depth)) {
    require(starts.size() % (depth + 2) == 0, "the pyramids do not all have the depth ", depth);
    for (size_t at = 0; at < starts.size(); at += depth + 2) {
      const Levels levels = read_levels(&starts[at], depth);
      require(levels.size(0) == 1, "a pyramid has ", levels.size(0), " roots, expected 1");
      items.push_back({levels, bytes, nodes});
      nodes = checked_count(int64_t{nodes} + levels.total(), "nodes");
      bytes += levels.starts[depth];
    }
  }

  void require_level(int level) const {
    require(level >= 0 && level <= depth, "level is ", level, ", expected 0 to ", depth);
  }
  void require_bytes(const Octree& octrees) const {
    require(octrees.size == bytes, "octrees has ", octrees.size, " bytes, but the pyramids count ", bytes);
  }
  void require_nodes(int rows) const {
    require(rows == nodes, "point_hierarchies has ", rows, " rows, but the pyramids count ", nodes);
  }
};

// One item's part of a batch's bytes.
GEOMOPS_HD Octree part_of(const Octree& octrees, int first_byte, int bytes, int nodes) {
  return {octrees.bytes + first_byte, octrees.exsum + first_byte, bytes, nodes};
}

struct Range {
  int begin, end;
};

// The point indices of a level, by the octree's own sums. It is empty below a level that is.
GEOMOPS_HD Range measure_level(const Octree& octree, int level) {
  Range range{0, 1};
  for (; level > 0 && range.begin < range.end; --level) {
    const Children last = octree.children(range.end - 1);
    range = {range.end, last.first + last.count()};
  }
  return range;
}

// One level of one item: its point indices, and its rows among that level's features.
struct LevelRows {
  int first_index, size, first_row;

  GEOMOPS_HD int index_of(int row) const { return row - first_row + first_index; }
  GEOMOPS_HD bool has(int index) const { return index >= first_index && index - first_index < size; }
  GEOMOPS_HD int row_of(int index) const { return index - first_index + first_row; }
  int end_row() const { return first_row + size; }

  // The same level of the next item.
  LevelRows next(const Item& item, int level) const {
    return {item.levels.starts[level], item.levels.size(level), end_row()};
  }
};

}  // namespace geomops::spc
