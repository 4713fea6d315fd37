// Maps at twice the stride, made from the bricks of the finer map alone.
//
// Morton order is nested: the up to eight bricks of a *family*, which share a brick of twice the width, are adjacent,
// and families are in Morton order themselves. So nothing is sorted or merged by hashing, and comparing each brick with
// the one before it counts the rows and bricks of all coarser maps at once.
#include "bricks.h"
#include "geomops/core/atomics.h"
#include "geomops/core/fold.h"
#include "geomops/group/running_sum.h"

namespace geomops::sparsetensor {
namespace {

constexpr int kAxes = 3, kSideBits = 2, kLevels = 8;
using Columns = Fixed<1 + kAxes>;
using Record = Pack<int, Brick::record_width(Columns::value)>;

// The bricks of a 3-D map whose stride is 2^shift on every axis.
struct Bricks {
  const int* records;
  int count, shift;

  static std::optional<Bricks> of(const Tensor& bricks, const Integers& stride) {
    if (stride.size() != kAxes) return {};
    const int shift = BrickShape(stride).shift[1];
    if (shift >= BrickShape::kMaxShift || stride != Integers(kAxes, int64_t{1} << shift)) return {};
    const int count = checked_count(bricks.rows(), "bricks");
    return Bricks{contiguous_ints(bricks, "bricks", {count, Brick::record_width(Columns::value)}), count, shift};
  }

  GEOMOPS_HD Record operator[](int number) const { return load_row(records, number, Brick::record_width(Columns{})); }

  // Bit `level` says whether a brick is the first in a cube of 2^level bricks a side.
  GEOMOPS_HD uint32_t firsts(int number) const {
    const Record own = (*this)[number], before = (*this)[std::max(number - 1, 0)];
    if (number == 0 || own[Brick::kOrigin] != before[Brick::kOrigin]) return UINT32_MAX;
    uint32_t difference = 0;
    for (int at = Brick::kOrigin + 1; at <= Brick::kOrigin + kAxes; ++at) difference |= own[at] ^ before[at];
    difference >>= shift + kSideBits;
    for (int distance = 1; distance < 32; distance *= 2) difference |= difference >> distance;
    return difference;
  }
  GEOMOPS_HD bool starts_family(int number) const { return firsts(number) & 2; }

  // The cells that a brick fills in its family's brick.
  GEOMOPS_HD uint64_t coarse_cells(int number) const {
    const Record record = (*this)[number];
    uint64_t any = Brick::read(record).cells, cells = 0;
    int corner = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      any |= any >> (1 << kSideBits * axis);
      corner |= (record[Brick::kOrigin + 1 + axis] >> (shift + kSideBits) & 1) * 2 << kSideBits * axis;
    }
    GEOMOPS_UNROLL
    for (const int cell : {0, 1, 4, 5, 16, 17, 20, 21}) cells |= (any >> 2 * cell & 1) << cell;
    return cells << corner;
  }
};

struct Counts {
  int halved_rows, cubes[1 + kLevels];  // the occupied cubes of 2^level bricks a side
  int bits;                             // set in any origin

  GEOMOPS_HD static Counts identity() { return {}; }
  GEOMOPS_HD static Counts merge(Counts a, const Counts& b) {
    a.halved_rows += b.halved_rows, a.bits |= b.bits;
    for (int level = 0; level <= kLevels; ++level) a.cubes[level] += b.cubes[level];
    return a;
  }
};

struct Count {
  Bricks bricks;

  GEOMOPS_HD Counts operator()(int64_t item) const {
    const int number = static_cast<int>(item);
    const uint32_t firsts = bricks.firsts(number);
    Counts counts{count_bits(bricks.coarse_cells(number))};
    for (int level = 0; level <= kLevels; ++level) counts.cubes[level] = firsts >> level & 1;
    for (int axis = 0; axis < kAxes; ++axis) counts.bits |= bricks[number][Brick::kOrigin + 1 + axis];
    return counts;
  }
};

// One running sum numbers the families, in its upper half, and their rows. Each brick clears its rows' share of the
// slots.
struct RecordFamilies {
  Bricks fine;
  int *records, *slots;

  GEOMOPS_HD uint64_t size(int number) const {
    return uint64_t{fine.starts_family(number)} << 32 | count_bits(fine.coarse_cells(number));
  }
  GEOMOPS_HD void visit(int number, uint64_t size, uint64_t before) const {
    const int start = static_cast<uint32_t>(before), rows = static_cast<uint32_t>(size);
    for (int i = 0; i < 2 * rows; ++i) slots[2 * int64_t{start} + i] = -1;
    if (size >> 32 == 0) return;
    const Record first = fine[number];
    uint64_t cells = fine.coarse_cells(number);
    while (++number < fine.count && !fine.starts_family(number)) cells |= fine.coarse_cells(number);
    int* const record = records + (before >> 32) * Brick::record_width(Columns::value);
    Brick{cells, start}.write(record);
    const int inner = (2 << (fine.shift + kSideBits)) - 1;
    for (int column = 0; column <= kAxes; ++column) {
      record[Brick::kOrigin + column] = first[Brick::kOrigin + column] & ~(column > 0 ? inner : 0);
    }
  }
};

// An item writes the rows of eight cells. A brick's first item also enters it in the hash table.
struct FillRows {
  static constexpr int kParts = 8;
  Bricks bricks;
  uint32_t capacity;
  int *slots, *coordinates;

  GEOMOPS_HD void operator()(int64_t item) const {
    const int number = static_cast<int>(item / kParts), first = item % kParts * 8;
    const Record record = bricks[number];
    const Brick brick = Brick::read(record);
    const auto origin = [&](int column) { return record[Brick::kOrigin + column]; };
    for (int cell = first; cell < first + 8; ++cell) {
      const int place = brick.place(cell);
      if (place < 0) continue;
      store_row(coordinates, place, Columns{}, [&](int column) {
        return origin(column) | (column > 0 ? (cell >> kSideBits * (column - 1) & 3) << bricks.shift : 0);
      });
    }
    if (first > 0) return;
    for (Probe probe(capacity, Columns{}, origin); atomic::claim(slots + probe.slot, number) >= 0;) probe.advance();
  }
};

}  // namespace

template <typename Backend>
Integers Halving<Backend>::count_halvings(const Backend& on, const Tensor& bricks, const Integers& stride) {
  const std::optional<Bricks> fine = Bricks::of(bricks, stride);
  if (!fine || fine->count == 0) return {};
  const Counts counts = fold(on, fine->count, Count{*fine});
  if (counts.bits & (stride[0] - 1)) return {};
  Integers sizes;
  for (int level = 1; level <= std::min(kLevels, BrickShape::kMaxShift - fine->shift); ++level) {
    sizes.push_back(level < kSideBits ? counts.halved_rows : counts.cubes[level - kSideBits]);
    sizes.push_back(counts.cubes[level]);
  }
  return sizes;
}

template <typename Backend>
Derived Halving<Backend>::halve_coordinates(const Backend& on, const Tensor& bricks, const Integers& stride,
                                            int64_t rows, int64_t families) {
  const std::optional<Bricks> fine = Bricks::of(bricks, stride);
  require(fine.has_value(), "only a 3-D map whose stride is one power of two can be halved");
  const uint32_t capacity = 2u * checked_count(rows, "rows");
  Tensor coordinates = empty(on, Dtype::int32, {rows, Columns::value}), slots = empty(on, Dtype::int32, {capacity});
  Tensor records = empty(on, Dtype::int32, {families, bricks.columns()});
  running_sum(on, fine->count, RecordFamilies{*fine, records.as<int>(), slots.as<int>()}, nullptr);
  const Bricks coarse{records.as<int>(), checked_count(families, "bricks"), fine->shift + 1};
  parallel_for(on, families * FillRows::kParts, FillRows{coarse, capacity, slots.as<int>(), coordinates.as<int>()});
  return {std::move(coordinates), std::move(slots), std::move(records)};
}

template struct Halving<Backend>;

}  // namespace geomops::sparsetensor
