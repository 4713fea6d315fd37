// Cells, Morton codes, and what a kernel sees of one octree.
#pragma once

#include <cstdint>

#include "geomops/core/check.h"
#include "geomops/core/math.h"
#include "geomops/core/tensor.h"

namespace geomops::spc {

constexpr int kMaxLevel = 15;

inline int checked_level(int64_t level) {
  require(level >= 0 && level <= kMaxLevel, "level is ", level, ", expected 0 to ", kMaxLevel);
  return static_cast<int>(level);
}

// As require(), for what a kernel finds in the data. The device asserts, which stops it before it can go on.
GEOMOPS_HD void require_data(bool condition, const char* message) {
  if (condition) return;
#ifdef __CUDA_ARCH__
  __assert_fail(message, __FILE__, __LINE__, "geomops.spc");
#else
  fail<std::invalid_argument>(+message);
#endif
}

struct Cell {
  int x, y, z;

  GEOMOPS_HD Cell corner(int j) const { return {x + (j >> 2), y + (j >> 1 & 1), z + (j & 1)}; }
  GEOMOPS_HD Cell child(int j) const { return Cell{2 * x, 2 * y, 2 * z}.corner(j); }
  // Which child its ancestor `above` levels up is.
  GEOMOPS_HD int octant(int above = 0) const {
    return (x >> above & 1) << 2 | (y >> above & 1) << 1 | (z >> above & 1);
  }
  GEOMOPS_HD bool is_in_grid(int level) const { return static_cast<uint32_t>(x | y | z) >> level == 0; }
};

// Moves bit i of the low 16 to bit 3i.
GEOMOPS_HD uint64_t spread_bits(uint64_t bits) {
  bits = (bits & 0xff) | (bits & 0xff00) << 16;
  bits = (bits | bits << 8) & 0x00f00f00f00f;
  bits = (bits | bits << 4) & 0x0c30c30c30c3;
  return (bits | bits << 2) & 0x249249249249;
}

GEOMOPS_HD int gather_bits(uint64_t bits) {
  bits &= 0x249249249249;
  bits = (bits | bits >> 2) & 0x0c30c30c30c3;
  bits = (bits | bits >> 4) & 0x00f00f00f00f;
  bits = (bits | bits >> 8) & 0x0000ff0000ff;
  return static_cast<int>((bits | bits >> 16) & 0xffff);
}

// Of the low 16 bits of each coordinate.
GEOMOPS_HD uint64_t to_morton(Cell cell) {
  return spread_bits(cell.x) << 2 | spread_bits(cell.y) << 1 | spread_bits(cell.z);
}

GEOMOPS_HD Cell from_morton(uint64_t code) {
  return {gather_bits(code >> 2), gather_bits(code >> 1), gather_bits(code)};
}

// The children of one node. They have consecutive point indices.
struct Children {
  uint32_t mask;
  int first;

  GEOMOPS_HD bool has(int j) const { return mask >> j & 1; }
  GEOMOPS_HD int count() const { return count_bits(mask); }
  // The point index of child j, or -1.
  GEOMOPS_HD int operator[](int j) const { return has(j) ? first + count_bits(mask & ((1u << j) - 1)) : -1; }
};

// The bytes and sums may come from a damaged file, so every lookup is checked.
struct Octree {
  const uint8_t* bytes;
  const int* exsum;
  int size;               // of both arrays
  int nodes = kMaxCount;  // children's indices are checked to lie below this

  // `node` must lie above the last level.
  GEOMOPS_HD Children children(int node) const {
    require_data(static_cast<uint32_t>(node) < static_cast<uint32_t>(size),
                 "a node has no byte: the level is below the octree's last, or octree and exsum are damaged");
    const uint32_t mask = bytes[node], before = node > 0 ? exsum[node - 1] : 0, through = exsum[node];
    require_data(before <= through && through - before == static_cast<uint32_t>(count_bits(mask)) &&
                     through < static_cast<uint32_t>(nodes),
                 "exsum is not the running count of the octree's bits, or counts more nodes than the pyramid has");
    return {mask, static_cast<int>(before) + 1};
  }

  // The point index of a cell of `level`'s grid, or -1.
  GEOMOPS_HD int find(Cell cell, int level) const {
    int node = 0;
    for (int above = level - 1; above >= 0 && node >= 0; --above) node = children(node)[cell.octant(above)];
    return node;
  }
};

inline void require_contiguous(const Tensor& vector, const char* name) {
  require(vector.rows() <= 1 || vector.strides[0] == 1, name, " has stride ", vector.strides[0], ", expected 1");
}

// Both tensors must be contiguous, and `exsum` in the current layout. Pass the hierarchy's rows as `nodes` if point
// indices will be used to read it.
inline Octree view_octree(const Tensor& octree, const Tensor& exsum, int64_t nodes = kMaxCount) {
  require_axes(octree, "octree", 1);
  require_like(octree, "octree", Dtype::uint8, octree.shape);
  require_like(exsum, "exsum", Dtype::int32, octree.shape);
  require_contiguous(octree, "octree");
  require_contiguous(exsum, "exsum");
  return {octree.as<uint8_t>(), exsum.as<int>(), checked_count(octree.rows(), "bytes"), checked_count(nodes, "nodes")};
}

}  // namespace geomops::spc
