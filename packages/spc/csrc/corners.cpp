// The dual of an octree, which is the corners of its cells, and each cell's places in it.
//
// Sorting eight corners for every node would mostly move repeats. Instead corners are handled in *blocks* of 2x2x2, a
// bit each. The corners of a family of siblings fall in eight blocks, so those are sorted and the equal ones merged.
#include "batch.h"
#include "cells.h"
#include "codes.h"
#include "geomops/group/by_index.h"
#include "tally.h"

namespace geomops::spc {
namespace {

constexpr int kMaxDualLevel = kMaxLevel - 1;

// One octree's hierarchy, or its dual's.
struct Hierarchy {
  Cells cells;
  Levels levels;
  int depth;

  Hierarchy(const Tensor& tensor, const char* name, const Integers& starts)
      : cells(tensor, name), depth(static_cast<int>(starts.size()) - 2) {
    require(depth >= 0 && depth <= kMaxDualLevel, "the depth is ", depth, ", expected 0 to ", kMaxDualLevel,
            ", beyond which corners overflow int16");
    levels = read_levels(starts.data(), depth);
    require(cells.size() == levels.total(), name, " has ", cells.size(), " rows, but its pyramid counts ",
            levels.total());
  }
};

// A family of siblings, and the corners that it has in each of the blocks at its parent's corners.
struct Family {
  Cell parent;
  int level;
  uint32_t members;

  // The corners of `members` in block `block`. Along an axis, the near block has the corners 0 and 1, of which both
  // halves touch 1. The far block has only the corner 2, which the far half touches.
  GEOMOPS_HD uint32_t corners(int block) const {
    const auto along = [&](uint32_t bits, int axis, uint32_t near) {
      return block & axis ? (bits & ~near) >> axis : bits | (bits & near) << axis;
    };
    return along(along(along(members, 4, 0x0f), 2, 0x33), 1, 0x55);
  }
};

// The weight of a node is the number of blocks that its family touches, if it is the first of that family.
struct Families : Hierarchy {
  GEOMOPS_HD Family led_by(int node) const {
    const int level = levels.level_of(node), end = levels.starts[level + 1];
    const Cell cell = cells[node], parent = ancestor(cell, 1);
    const bool first = node == levels.starts[level];
    const Cell previous = cells[first ? node : node - 1];
    require_data(cell.is_in_grid(level) && (first || to_morton(previous) < to_morton(cell)),
                 "a level of point_hierarchy is not distinct cells of its grid in Morton order");
    Family family{parent, level, 0};
    if (!first && ancestor(previous, 1) == parent) return family;
    for (int sibling = node; sibling < end && sibling < node + 8; ++sibling) {
      const Cell other = cells[sibling];
      if (!(ancestor(other, 1) == parent)) break;
      family.members |= 1u << other.octant();
    }
    return family;
  }

  GEOMOPS_HD int operator()(int64_t node) const {
    const Family family = led_by(node);
    int blocks = 0;
    GEOMOPS_UNROLL
    for (int block = 0; block < 8; ++block) blocks += family.corners(block) != 0;
    return blocks;
  }
};

// A block's code is its Morton code under a leading 1, which orders the levels. Its tag is its corners.
struct ListBlocks {
  Families families;
  Codes blocks;

  GEOMOPS_HD void operator()(int64_t node, int count, int64_t at) const {
    if (count == 0) return;
    const Family family = families.led_by(node);
    GEOMOPS_UNROLL
    for (int block = 0; block < 8; ++block) {
      const uint64_t code = uint64_t{1} << 3 * family.level | to_morton(family.parent.corner(block));
      if (family.corners(block)) blocks.slots[at++] = blocks.pack({code, family.corners(block)});
    }
  }
};

struct ListedBlock {
  Codes blocks;

  GEOMOPS_HD TaggedCode operator()(int64_t i) const { return blocks[i]; }
};

// The weight of a sorted block is the number of corners that it and its equals have, if it is the first of them.
struct MergedBlocks {
  Codes blocks;

  GEOMOPS_HD uint32_t corners(int first) const {
    const uint64_t code = blocks[first].code;
    if (first > 0 && blocks[first - 1].code == code) return 0;
    uint32_t merged = 0;
    for (int i = first; i < blocks.size && blocks[i].code == code; ++i) merged |= blocks[i].tag;
    return merged;
  }

  GEOMOPS_HD int operator()(int64_t i) const { return count_bits(corners(i)); }
};

struct WriteCorners {
  MergedBlocks merged;
  StoredCell* dual;
  Levels* levels;

  GEOMOPS_HD void operator()(int64_t i, int count, int64_t at) const {
    if (count == 0) return;
    const uint64_t code = merged.blocks[i].code;
    const int level = count_digits(code) - 1;
    if (i > 0 && merged.blocks[i - 1].code >> 3 * level == 0) levels->starts[level] = static_cast<int>(at);
    const Cell block = from_morton(code ^ uint64_t{1} << 3 * level);
    const uint32_t corners = merged.corners(i);
    GEOMOPS_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (corners >> j & 1) dual[at++] = block.child(j);
    }
  }
};

// The Morton codes of the nodes, and then of the corners.
struct EncodeBoth {
  Hierarchy nodes, dual;
  uint64_t* codes;

  GEOMOPS_HD void operator()(int64_t i) const {
    const bool is_corner = i >= nodes.cells.size();
    const Cell cell = is_corner ? dual.cells[i - nodes.cells.size()] : nodes.cells[i];
    codes[i] = cell.is_in_grid(kMaxLevel) ? to_morton(cell) : ~uint64_t{0};
  }
};

// Neighbouring threads search for nearby codes, so most of their steps read the same address.
struct FindTrinkets {
  Hierarchy nodes;
  Levels dual_levels;
  const uint64_t *node_codes, *dual_codes;
  Pack<int, 8>* trinkets;
  int* parents;

  // The place of `cell` among codes[begin] up to codes[end].
  GEOMOPS_HD static int place(const uint64_t* codes, int begin, int end, Cell cell) {
    const uint64_t code = to_morton(cell);
    const int at = begin + first_where(end - begin, [&](int i) { return codes[begin + i] >= code; });
    require_data(at < end && codes[at] == code,
                 "a node's parent is not in point_hierarchy, or its corner is not in point_hierarchy_dual");
    return at;
  }

  GEOMOPS_HD void operator()(int64_t node) const {
    const int level = nodes.levels.level_of(node);
    const Cell cell = nodes.cells[node];
    require_data(cell.is_in_grid(level), "point_hierarchy has a cell outside its level's grid");
    // Morton order rises along every axis, so the first and last corners enclose the others.
    const uint64_t* corners = dual_codes + dual_levels.starts[level];
    Pack<int, 8> places;
    places[0] = place(corners, 0, dual_levels.size(level), cell);
    places[7] = place(corners, 0, dual_levels.size(level), cell.corner(7));
    GEOMOPS_UNROLL
    for (int j = 1; j < 7; ++j) places[j] = place(corners, places[0], places[7], cell.corner(j));
    trinkets[node] = places;
    const int* starts = nodes.levels.starts;
    parents[node] = level == 0 ? -1 : place(node_codes, starts[level - 1], starts[level], ancestor(cell, 1));
  }
};

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Corners<Backend>::make_dual(const Backend& on, const Tensor& point_hierarchy,
                                                       const Integers& starts) {
  const Families families{{point_hierarchy, "point_hierarchy", starts}};
  const Tally listing(on, families.cells.size(), families);
  const int listed = checked_count(listing.total(), "blocks of corners");
  const Scratch<Slot> slots(on, listed);
  const Codes blocks{slots.data(), listed, 3 * families.depth + 1};
  listing.visit(ListBlocks{families, blocks});
  sort_codes(on, blocks, ListedBlock{blocks});

  const Tally merging(on, listed, MergedBlocks{blocks});
  const int corners = checked_count(merging.total(), "corners");
  Tensor dual = empty(on, Dtype::int16, {corners, 3});
  Readback<Backend, Levels> readback(on, 1);
  merging.visit(WriteCorners{{blocks}, dual.as<StoredCell>(), readback.address()});
  Levels levels = readback.read()[0];
  levels.starts[kMaxLevel + 1] = corners;
  for (int level = kMaxLevel; level > 0; --level) {
    if (families.levels.size(level) == 0) levels.starts[level] = levels.starts[level + 1];
  }
  Tensor pyramid = empty(Cpu{}, Dtype::int32, {2, families.depth + 2});
  write_pyramid(levels, families.depth, pyramid.as<int>());
  return {std::move(dual), std::move(pyramid)};
}

template <typename Backend>
std::tuple<Tensor, Tensor> Corners<Backend>::make_trinkets(const Backend& on, const Tensor& point_hierarchy,
                                                           const Tensor& point_hierarchy_dual, const Integers& starts,
                                                           const Integers& dual_starts) {
  const Hierarchy nodes(point_hierarchy, "point_hierarchy", starts);
  const Hierarchy dual(point_hierarchy_dual, "point_hierarchy_dual", dual_starts);
  require(dual.depth == nodes.depth, "pyramid_dual has depth ", dual.depth, ", expected pyramid's, ", nodes.depth);
  const int count = nodes.cells.size();
  const Scratch<uint64_t> codes(on, int64_t{count} + dual.cells.size());
  parallel_for(on, int64_t{count} + dual.cells.size(), EncodeBoth{nodes, dual, codes.data()});
  Tensor trinkets = empty(on, Dtype::int32, {count, 8}), parents = empty(on, Dtype::int32, {count});
  parallel_for(on, count,
               FindTrinkets{nodes, dual.levels, codes.data(), codes.data() + count, trinkets.as<Pack<int, 8>>(),
                            parents.as<int>()});
  return {std::move(trinkets), std::move(parents)};
}

template struct Corners<Backend>;

}  // namespace geomops::spc
