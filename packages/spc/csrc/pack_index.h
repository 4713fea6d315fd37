// Which pack each row lies in, and where each pack starts.
#pragma once

#include <algorithm>

#include "geomops/core/fold.h"
#include "geomops/group/number.h"
#include "octree.h"

namespace geomops::spc {

// Packs are folded in blocks of this many rows, blocks of as many blocks, and so on: see pack_scan.h.
constexpr int kPackBlockBits = 4, kPackBlock = 1 << kPackBlockBits;

// `boundaries`, with one more after the last row.
struct Boundaries {
  Matrix<const uint8_t> marks;
  int rows;

  Boundaries(const Tensor& boundaries, int64_t rows)
      : marks(boundaries.matrix<const uint8_t>()), rows(checked_count(rows, "rows")) {
    require_like(boundaries, "boundaries", Dtype::boolean, {rows});
  }

  GEOMOPS_HD bool operator[](int row) const { return row == rows || marks(row, 0); }
  GEOMOPS_HD void check(int row) const {
    if (row == 0) require_data((*this)[0], "boundaries[0] is 0, expected row 0 to open a pack");
  }
};

struct Pack {
  int begin, size;
};

// Packs as a scan meets them. A *place* is a row's number, counted from the last row if `reverse`.
struct Packs {
  const int *pack_of, *starts;
  int rows;
  int longest;  // a pack of a whole block or more has at most this many rows
  bool reverse;

  GEOMOPS_HD int row(int place) const { return reverse ? rows - 1 - place : place; }
  GEOMOPS_HD Pack operator[](int number) const {
    const int begin = starts[number], end = starts[number + 1];
    return {reverse ? rows - end : begin, end - begin};
  }
  GEOMOPS_HD Pack at(int place) const { return (*this)[pack_of[row(place)]]; }
  // For reading an array that has one row a pack.
  GEOMOPS_HD int checked_pack_of(int row, int count) const {
    require_data(pack_of[row] < count, "boundaries opens more packs than there are rows to spread over them");
    return pack_of[row];
  }
};

namespace detail {

struct NumberPacks {
  Boundaries boundaries;
  int *pack_of, *starts;

  GEOMOPS_HD bool marked(int row) const { return boundaries[row]; }
  GEOMOPS_HD void visit(int row, bool opens, int before) const {
    boundaries.check(row);
    pack_of[row] = before + opens - 1;
    if (opens) starts[before] = row;
  }
};

struct PackCensus {
  int count, longest;

  GEOMOPS_HD static PackCensus identity() { return {0, 0}; }
  GEOMOPS_HD static PackCensus merge(PackCensus a, PackCensus b) {
    return {std::max(a.count, b.count), std::max(a.longest, b.longest)};
  }
};

// One row in every block's worth, counting back from the last, meets the last pack and all that fill a block.
struct SamplePacks {
  Packs packs;

  GEOMOPS_HD PackCensus operator()(int64_t sample) const {
    const int number = packs.pack_of[packs.rows - 1 - sample * kPackBlock];
    return {number + 1, packs[number].size};
  }
};

}  // namespace detail

// Owns what Packs points to. Building it does not wait for the device.
class PackIndex {
 public:
  template <typename Backend>
  PackIndex(const Backend& on, const Boundaries& boundaries)
      : rows_(boundaries.rows), longest_(rows_), memory_(on, 2 * (int64_t{rows_} + 1)) {
    number_marked(on, rows_ + 1, detail::NumberPacks{boundaries, memory_.data(), starts()}, nullptr);
  }

  Packs packs(bool reverse = false) const { return {memory_.data(), starts(), rows_, longest_, reverse}; }

  // The number of packs. This waits, and learns on the way how long they are, which saves later scans some launches.
  template <typename Backend>
  int count(const Backend& on) {
    const auto census = fold(on, ceil_div(rows_, kPackBlock), detail::SamplePacks{packs()});
    longest_ = census.longest;
    return census.count;
  }

 private:
  int* starts() const { return memory_.data() + rows_ + 1; }

  int rows_, longest_;
  Scratch<int> memory_;
};

}  // namespace geomops::spc
