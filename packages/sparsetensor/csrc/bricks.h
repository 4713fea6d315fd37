// The index of a coordinate map.
//
// Space is cut into bricks of 64 cells (4x4x4 in 3-D), a cell being as wide as the largest power of two in the map's
// stride. A few bits of each axis name a point's cell, and all its other bits the brick, so any int32 point has a
// brick and a cell, on the stride's grid or off it. Occupied bricks are kept in Morton order, sample by sample, and a
// row's *place* is its rank by brick and then by cell.
//   slots   a hash table with linear probing, at most half full, of brick numbers or -1;
//   bricks  a record for each: a bit for every occupied cell, the place of the first, and the brick's origin;
//   order   the row at each place, unless rows are their own places.
#pragma once

#include "maps.h"

#include "geomops/core/columns.h"

namespace geomops::sparsetensor {

GEOMOPS_HD bool fits_int32(int64_t value) { return value == static_cast<int32_t>(value); }

// The multiple of `stride` at or below `value`. A stride of 0 has the one cell 0.
GEOMOPS_HD int64_t round_down(int value, int stride) {
  if (stride == 0) return 0;
  const int rest = value % stride;
  return int64_t{value} - (rest < 0 ? rest + stride : rest);
}

template <int N>
using Fixed = std::integral_constant<int, N>;

// Row `row` of a contiguous, 16-byte aligned matrix. A fixed width is read at once, in vectors where it allows them.
GEOMOPS_HD const int* load_row(const int* matrix, int64_t row, int width) { return matrix + row * width; }

template <int N>
GEOMOPS_HD Pack<int, N> load_row(const int* matrix, int64_t row, Fixed<N>) {
  if constexpr (N % 4 == 0) {
    return PackedColumns<N>{0}.load(Matrix<const int>{matrix, N}, row);
  } else {
    return make_pack<N>([&](int column) { return matrix[row * N + column]; });
  }
}

// Stores value(0), value(1), ... there.
template <typename Value>
GEOMOPS_HD void store_row(int* matrix, int64_t row, int width, const Value& value) {
  for (int column = 0; column < width; ++column) matrix[row * width + column] = value(column);
}

#ifdef __CUDA_ARCH__
template <typename Value>
GEOMOPS_HD void store_row(int* matrix, int64_t row, Fixed<4>, const Value& value) {
  reinterpret_cast<int4*>(matrix)[row] = {value(0), value(1), value(2), value(3)};
}
#endif

// A point is a function from a column to its value there, so that it needs no storage, whatever its dimension.
struct BrickShape {
  static constexpr int kCellBits = 6, kMaxShift = 31 - kCellBits;
  int columns;
  // For the batch column and the axes that share the cell's bits: which bits, the lowest, and its place in the cell.
  int inner[1 + kCellBits] = {}, shift[1 + kCellBits] = {}, weight[1 + kCellBits] = {};

  explicit BrickShape(const Integers& stride) : columns(1 + checked_count(stride.size(), "axes")) {
    for (const int64_t each : stride)
      require(each >= 0 && fits_int32(each), "a tensor stride of ", each, " is invalid");
    const int axes = std::min(columns - 1, +kCellBits);
    for (int axis = 0, used = 0; axis < axes; ++axis) {
      const int bits = (kCellBits - used) / (axes - axis);
      shift[1 + axis] = stride[axis] ? std::min(__builtin_ctzll(stride[axis]), +kMaxShift) : 0;
      inner[1 + axis] = ((1 << bits) - 1) << shift[1 + axis];
      weight[1 + axis] = used;
      used += bits;
    }
  }

  // body(columns), compiled apart for 2, 3 and 4 axes, so that its loops unroll and its points stay in registers.
  template <typename Body>
  GEOMOPS_HD auto with_columns(const Body& body) const {
    if (columns == 4) return body(Fixed<4>{});
    if (columns == 3) return body(Fixed<3>{});
    if (columns == 5) return body(Fixed<5>{});
    return body(columns);
  }

  GEOMOPS_HD int origin(int column, int value) const { return column <= kCellBits ? value & ~inner[column] : value; }

  template <typename Point>
  GEOMOPS_HD int cell(int columns, const Point& point) const {
    int cell = 0;
    for (int column = 1; column < columns && column <= kCellBits; ++column) {
      cell |= (point(column) & inner[column]) >> shift[column] << weight[column];
    }
    return cell;
  }
};

// The slots that a brick may be in, in the order to try them.
struct Probe {
  uint32_t slot, capacity;

  template <typename Point>
  GEOMOPS_HD Probe(uint32_t capacity, int columns, const Point& origin) : capacity(capacity) {
    uint32_t hash = 0;
    for (int column = 0; column < columns; ++column) {
      hash = (hash ^ origin(column)) * 0x9e3779b1;
      hash ^= hash >> 15;
    }
    slot = uint64_t{hash * 0x85ebca6b} * capacity >> 32;
  }

  GEOMOPS_HD void advance() { slot = slot + 1 == capacity ? 0 : slot + 1; }
};

struct Brick {
  // A record is the two halves of `cells`, `start` and the origin, padded to whole 16-byte loads.
  static constexpr int kOrigin = 3;
  GEOMOPS_HD static constexpr int record_width(int columns) { return round_up(kOrigin + columns, 4); }
  template <int N>
  GEOMOPS_HD static auto record_width(Fixed<N>) {
    return Fixed<record_width(N)>{};
  }

  uint64_t cells = 0;
  int start = 0;

  template <typename Record>
  GEOMOPS_HD static Brick read(const Record& record) {
    return {uint64_t{static_cast<uint32_t>(record[1])} << 32 | static_cast<uint32_t>(record[0]), record[2]};
  }
  GEOMOPS_HD void write(int* record) const {
    record[0] = static_cast<int>(cells);
    record[1] = static_cast<int>(cells >> 32);
    record[2] = start;
  }

  // The cell's place, or -1.
  GEOMOPS_HD int place(int cell) const {
    const uint64_t up_to_cell = cells << (63 - cell);
    return up_to_cell >> 63 ? start + count_bits(up_to_cell) - 1 : -1;
  }
};

struct BrickIndex {
  BrickShape shape;
  uint32_t capacity;
  const int *slots, *bricks, *order;

  // The brick with this origin, or an empty one.
  template <typename Width, typename Point>
  GEOMOPS_HD Brick brick(Width columns, const Point& origin) const {
    if (capacity == 0) return {};
    for (Probe probe(capacity, columns, origin);; probe.advance()) {
      const int64_t number = slots[probe.slot];
      if (number < 0) return {};
      const auto record = load_row(bricks, number, Brick::record_width(columns));
      int difference = 0;
      for (int column = 0; column < columns; ++column) difference |= record[Brick::kOrigin + column] ^ origin(column);
      if (difference == 0) return Brick::read(record);
    }
  }

  // The place of a point, or -1. Its values may be 64-bit, and one beyond int32 is absent.
  template <typename Width, typename Point>
  GEOMOPS_HD int place(Width columns, const Point& point) const {
    bool fits = true;
    for (int column = 1; column < columns; ++column) fits &= fits_int32(point(column));
    if (!fits) return -1;
    const auto narrow = [&](int column) { return static_cast<int>(point(column)); };
    const auto origin = [&](int column) { return shape.origin(column, narrow(column)); };
    return brick(columns, origin).place(shape.cell(columns, narrow));
  }

  GEOMOPS_HD int row_at(int place) const { return order && place >= 0 ? order[place] : place; }
};

inline Matrix<const int> checked_coordinates(const Tensor& coordinates, const char* name, const BrickShape& shape) {
  require_axes(coordinates, name, 2);
  require_like(coordinates, name, Dtype::int32, {checked_count(coordinates.rows(), name), shape.columns});
  return coordinates.matrix<const int>();
}

// Offsets past this reach nothing from any int32 point, and sums with them cannot overflow.
constexpr int64_t kMaxOffset = int64_t{1} << 32;

inline int checked_taps(const Integers& offsets, const BrickShape& shape) {
  const size_t axes = shape.columns - 1;
  require(axes > 0 && offsets.size() % axes == 0, "there are ", offsets.size(), " offsets for ", axes, " axes");
  for (const int64_t each : offsets) require(each >= -kMaxOffset && each <= kMaxOffset, "an offset is ", each);
  return checked_count(offsets.size() / axes, "taps");
}

}  // namespace geomops::sparsetensor
