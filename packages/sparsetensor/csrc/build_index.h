// Builds the index of bricks.h over a list of points, which may repeat, with one wait for the device.
//   copy    writes the points out, and clears the table;
//   claim   each point finds its brick's slot, or takes a free one, and sets its cell's bit;
//   count   the distinct points and bricks, and their extent, return to the host;
//   sort    the bricks, which are several times fewer than the points, by as many Morton bits as their extent needs;
//   record  a running sum of their sizes gives each its first place.
// Races decide which slot a brick takes and which point stands for it meanwhile, and neither reaches a result.
#pragma once

#include <climits>

#include "bricks.h"
#include "geomops/core/atomics.h"
#include "geomops/core/fold.h"
#include "geomops/group/running_sum.h"
#include "geomops/group/sort.h"

namespace geomops::sparsetensor {

struct Census {
  int points, bricks;  // distinct ones
  int low_batch, high_batch;
  int low, high, bits;  // over all axes of the bricks' origins: the extremes, and the bits set in any

  GEOMOPS_HD static Census identity() { return {0, 0, INT_MAX, INT_MIN, INT_MAX, INT_MIN, 0}; }
  GEOMOPS_HD static Census merge(const Census& a, const Census& b) {
    return {a.points + b.points,
            a.bricks + b.bricks,
            std::min(a.low_batch, b.low_batch),
            std::max(a.high_batch, b.high_batch),
            std::min(a.low, b.low),
            std::max(a.high, b.high),
            a.bits | b.bits};
  }
};

// An index under construction, whose slots hold one point of each brick.
struct Draft {
  BrickShape shape;
  uint32_t capacity;
  int *points, *slots;
  uint64_t* cells;    // of the brick that each point stands for, if any
  uint32_t* claimed;  // the slots in use
  int* claimed_count;

  GEOMOPS_HD int origin(int64_t item, int column) const {
    return shape.origin(column, points[item * shape.columns + column]);
  }
};

template <typename Source>
struct CopyPoints {
  Draft draft;
  Source source;

  GEOMOPS_HD void operator()(int64_t item) const {
    draft.shape.with_columns([&](auto columns) {
      // No derived map has a negative batch index, so one marks a point that has left int32.
      bool fits = true;
      for (int column = 1; column < columns; ++column) fits &= fits_int32(source(item, column));
      store_row(draft.points, item, columns,
                [&](int column) { return column == 0 && !fits ? -1 : static_cast<int>(source(item, column)); });
    });
    draft.slots[2 * item] = draft.slots[2 * item + 1] = -1;
    draft.cells[item] = 0;
    if (item == 0) *draft.claimed_count = 0;
  }
};

struct ClaimBricks {
  Draft draft;

  GEOMOPS_HD void operator()(int64_t item) const {
    draft.shape.with_columns([&](auto columns) {
      const auto point = load_row(draft.points, item, columns);
      const auto origin = [&](int column) { return draft.shape.origin(column, point[column]); };
      Probe probe(draft.capacity, columns, origin);
      int owner;
      for (; (owner = atomic::claim(draft.slots + probe.slot, static_cast<int>(item))) >= 0; probe.advance()) {
        const auto other = load_row(draft.points, owner, columns);
        int difference = 0;
        for (int column = 0; column < columns; ++column) {
          difference |= draft.shape.origin(column, point[column] ^ other[column]);
        }
        if (difference == 0) break;
      }
      const int cell = draft.shape.cell(columns, [&](int column) { return point[column]; });
      atomic::set_bits(draft.cells + (owner < 0 ? item : owner), uint64_t{1} << cell);
      if (owner < 0) draft.claimed[atomic::increment(draft.claimed_count)] = probe.slot;
    });
  }
};

struct TakeCensus {
  Draft draft;

  GEOMOPS_HD Census operator()(int64_t item) const {
    return draft.shape.with_columns([&](auto columns) {
      const auto point = load_row(draft.points, item, columns);
      const uint64_t cells = draft.cells[item];
      Census census{count_bits(cells), cells != 0, point[0], point[0], INT_MAX, INT_MIN, 0};
      for (int column = 1; column < columns; ++column) {
        const int origin = draft.shape.origin(column, point[column]);
        census.low = std::min(census.low, origin);
        census.high = std::max(census.high, origin);
        census.bits |= origin;
      }
      return census;
    });
  }
};

// A brick's key is its batch index above the interleaved bits of its origin, less those that no two bricks differ in.
// Origins are counted from the corner of the two smallest aligned cubes that hold them all. Their order is then that of
// the whole origins, whatever the extent, as halving.cpp needs.
struct MortonKey {
  int low_batch, low, first_level = 0, levels = 0;
  int64_t batch_at = 0, bits;

  MortonKey(const Census& census, int axes) : low_batch(census.low_batch), low(census.low) {
    if (census.bits != 0) {
      first_level = __builtin_ctz(census.bits);
      int side = 0;
      while (int64_t{census.high >> side} - (low >> side) > 1) ++side;
      low &= UINT32_MAX << side;
      levels = bit_width((int64_t{census.high} - low) >> first_level);
      batch_at = int64_t{levels} * axes;
    }
    bits = batch_at + bit_width(int64_t{census.high_batch} - low_batch);
  }
};

// The 32 bits of each brick's key from `first_bit` up.
struct KeyWord {
  Draft draft;
  MortonKey key;
  int64_t first_bit;
  const Slot* sorted;  // by the bits below

  GEOMOPS_HD Slot operator()(int64_t item) const {
    const uint32_t slot = first_bit == 0 ? draft.claimed[item] : sorted[item].row;
    const int point = draft.slots[slot], axes = draft.shape.columns - 1;
    uint32_t word = 0;
    for (int axis = 0; axis < axes; ++axis) {
      uint32_t value = (static_cast<uint32_t>(draft.origin(point, 1 + axis)) - key.low) >> key.first_level;
      for (int64_t at = axis - first_bit; value != 0 && at < 32; at += axes, value >>= 1) {
        if (at >= 0) word |= (value & 1) << at;
      }
    }
    const uint32_t batch = static_cast<uint32_t>(draft.origin(point, 0)) - key.low_batch;
    const int64_t at = key.batch_at - first_bit;
    if (at > -32 && at < 32) word |= at < 0 ? batch >> -at : batch << at;
    return {word, static_cast<int>(slot)};
  }
};

struct RecordBricks {
  Draft draft;
  const Slot* sorted;  // or null, for bricks in the order that they were claimed
  int* bricks;

  GEOMOPS_HD int& slot(int number) const {
    return draft.slots[sorted ? static_cast<uint32_t>(sorted[number].row) : draft.claimed[number]];
  }
  GEOMOPS_HD int size(int number) const { return count_bits(draft.cells[slot(number)]); }
  GEOMOPS_HD void visit(int number, int, int start) const {
    const int point = slot(number), columns = draft.shape.columns;
    int* const record = bricks + int64_t{number} * Brick::record_width(columns);
    Brick{draft.cells[point], start}.write(record);
    for (int column = 0; column < columns; ++column) record[Brick::kOrigin + column] = draft.origin(point, column);
    slot(number) = number;
  }
};

struct BuiltIndex {
  Tensor points, slots, bricks;
  Census census;
  BrickIndex index;  // with no order
};

enum class Places { spatial, arbitrary };

// The points are source(item, column), for each item below `count`.
template <typename Backend, typename Source>
BuiltIndex build_index(const Backend& on, const BrickShape& shape, int count, const Source& source, Places places) {
  const uint32_t capacity = 2u * count;
  Tensor points = empty(on, Dtype::int32, {count, shape.columns}), slots = empty(on, Dtype::int32, {capacity});
  // One allocation, since a small scene is bound by the host.
  const int64_t spare_size = spare_slots(on, places == Places::spatial ? count : 0);
  const Scratch<uint64_t> scratch(on, spare_size + int64_t{count} * 2 + ceil_div(int64_t{count} + 1, 2));
  Slot* const spare = reinterpret_cast<Slot*>(scratch.data());
  uint64_t* const cells = scratch.data() + spare_size;
  Slot* const sorted = reinterpret_cast<Slot*>(cells + count);
  uint32_t* const claimed = reinterpret_cast<uint32_t*>(sorted + count);
  int* const claimed_count = reinterpret_cast<int*>(claimed + count);
  const Draft draft{shape, capacity, points.as<int>(), slots.as<int>(), cells, claimed, claimed_count};

  parallel_for(on, count, CopyPoints<Source>{draft, source});
  parallel_for(on, count, ClaimBricks{draft});
  const Census census = count ? fold(on, count, TakeCensus{draft}) : Census::identity();
  const bool sorts = places == Places::spatial && census.bricks > 1;
  if (sorts) {
    const MortonKey key(census, shape.columns - 1);
    for (int64_t bit = 0; bit < key.bits; bit += 32) {
      const uint32_t largest = UINT32_MAX >> (32 - std::min<int64_t>(key.bits - bit, 32));
      sort_slots(on, census.bricks, largest, KeyWord{draft, key, bit, sorted}, sorted, spare);
    }
  }
  Tensor bricks = empty(on, Dtype::int32, {census.bricks, Brick::record_width(shape.columns)});
  running_sum(on, census.bricks, RecordBricks{draft, sorts ? sorted : nullptr, bricks.as<int>()}, nullptr, spare);
  const BrickIndex index{shape, capacity, slots.as<int>(), bricks.as<int>(), nullptr};
  return {std::move(points), std::move(slots), std::move(bricks), census, index};
}

}  // namespace geomops::sparsetensor
