#include "bricks.h"
#include "geomops/core/upload.h"

namespace geomops::sparsetensor {
namespace {

BrickIndex index_of(const Tensor& slots, const Tensor& bricks, const OptionalTensor& order, const Integers& stride) {
  const BrickShape shape(stride);
  require_like(slots, "slots", Dtype::int32, {slots.rows()});
  require_like(bricks, "bricks", Dtype::int32, {bricks.rows(), Brick::record_width(shape.columns)});
  return {shape, static_cast<uint32_t>(slots.rows()), slots.as<int>(), bricks.as<int>(),
          order ? order->as<int>() : nullptr};
}

struct FindRows {
  BrickIndex index;
  Matrix<const int> queries;
  const int64_t* stride;  // to round down to, or null
  int* rows;

  GEOMOPS_HD void operator()(int64_t query) const {
    const auto point = [&](int column) {
      const int value = queries(query, column);
      return stride && column > 0 ? round_down(value, static_cast<int>(stride[column - 1])) : value;
    };
    rows[query] = index.row_at(index.shape.with_columns([&](auto columns) { return index.place(columns, point); }));
  }
};

// A neighbour table to fill. Its columns come in spatial order, so threads that run together read the same bricks.
struct Table {
  BrickIndex index;
  Matrix<const int> centres;
  const int* centre_order;
  int64_t length;
  int* neighbours;

  GEOMOPS_HD int64_t centre(int64_t position) const { return centre_order ? centre_order[position] : position; }
};

// Any offsets in any dimension: a search for each entry. A thread takes a run of one column's taps, which mostly fall
// in the same few bricks. The run is the whole column, unless that would leave a GPU short of threads.
struct FindEachTap : Table {
  static constexpr int64_t kEnoughThreads = 1 << 18;
  const int64_t* offsets;
  int64_t taps, run;

  FindEachTap(const Table& table, const int64_t* offsets, int64_t taps)
      : Table(table),
        offsets(offsets),
        taps(taps),
        run(std::max<int64_t>(1, std::min(taps, taps * length / kEnoughThreads))) {}

  int64_t items() const { return ceil_div(taps, run) * length; }

  GEOMOPS_HD void operator()(int64_t item) const {
    const int64_t first = item / length * run, position = item % length, row = centre(position);
    index.shape.with_columns([&](auto columns) {
      for (int64_t tap = first; tap < std::min(first + run, taps); ++tap) {
        const int64_t* const offset = offsets + tap * (columns - 1);
        const auto point = [&](int column) { return centres(row, column) + (column > 0 ? offset[column - 1] : 0); };
        neighbours[tap * length + position] = index.row_at(index.place(columns, point));
      }
    });
  }
};

// A 3-D box of adjacent cells, first or last axis fastest, with sides short enough to lie within 2x2x2 bricks.
struct Box {
  static constexpr int kAxes = 3, kBrickSide = 4, kMaxSide = kBrickSide + 1;
  int64_t corner[kAxes];
  int sides[kAxes], tap_steps[kAxes];

  // The box whose cells are these offsets, if there is one.
  static std::optional<Box> of(const Integers& offsets, const BrickShape& shape) {
    if (shape.columns != 1 + kAxes || offsets.empty()) return {};
    Box box;
    size_t taps = 1;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t steps = (offsets[offsets.size() - kAxes + axis] - offsets[axis]) >> shape.shift[1 + axis];
      if (steps < 0 || steps >= kMaxSide) return {};
      box.corner[axis] = offsets[axis];
      taps *= box.sides[axis] = static_cast<int>(steps) + 1;
    }
    if (taps * kAxes != offsets.size()) return {};
    if (box.try_steps({1, box.sides[0], box.sides[0] * box.sides[1]}, offsets, shape)) return box;
    if (box.try_steps({box.sides[1] * box.sides[2], box.sides[2], 1}, offsets, shape)) return box;
    return {};
  }

 private:
  // Whether a step along each axis is so many taps.
  bool try_steps(const int (&steps)[kAxes], const Integers& offsets, const BrickShape& shape) {
    std::copy_n(steps, kAxes, tap_steps);
    for (size_t at = 0; at < offsets.size(); ++at) {
      const size_t tap = at / kAxes, axis = at % kAxes;
      const int64_t step = tap / steps[axis] % sides[axis] << shape.shift[1 + axis];
      if (offsets[at] != corner[axis] + step) return false;
    }
    return true;
  }
};

// A thread fills a column: it searches once for each brick that its box touches, and then only tests bits. Bricks are
// picked by selects, an axis at a time, which keeps them in registers.
struct FindBox : Table {
  Box box;

  GEOMOPS_HD void operator()(int64_t position) const {
    constexpr int kAxes = Box::kAxes, kSide = Box::kBrickSide;
    const int64_t row = centre(position);
    const int batch = centres(row, 0);
    int first_cell[kAxes], origins[kAxes][2];
    bool touched[kAxes][2];
    GEOMOPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int shift = index.shape.shift[1 + axis];
      const int64_t corner = centres(row, 1 + axis) + box.corner[axis];
      const int64_t near = corner & ~int64_t{index.shape.inner[1 + axis]}, far = near + (kSide << shift);
      first_cell[axis] = corner >> shift & (kSide - 1);
      origins[axis][0] = static_cast<int>(near);
      origins[axis][1] = static_cast<int>(far);
      touched[axis][0] = fits_int32(near);
      touched[axis][1] = fits_int32(far) && first_cell[axis] + box.sides[axis] > kSide;
    }
    Brick bricks[8];
    GEOMOPS_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!touched[0][i & 1] || !touched[1][i >> 1 & 1] || !touched[2][i >> 2]) continue;
      const int origin[] = {batch, origins[0][i & 1], origins[1][i >> 1 & 1], origins[2][i >> 2]};
      bricks[i] = index.brick(Fixed<1 + kAxes>{}, [&](int column) { return origin[column]; });
    }

    for (int k = 0, z = first_cell[2]; k < box.sides[2]; ++k, ++z) {
      const auto layer = make_pack<4>([&](int i) { return pick(z, bricks[i], bricks[i + 4]); });
      for (int j = 0, y = first_cell[1]; j < box.sides[1]; ++j, ++y) {
        int* const out = neighbours + (j * box.tap_steps[1] + k * box.tap_steps[2]) * length + position;
        fill_line(pick(y, layer[0], layer[2]), pick(y, layer[1], layer[3]), first_cell[0],
                  (z & (kSide - 1)) * kSide * kSide + (y & (kSide - 1)) * kSide, out);
      }
    }
  }

 private:
  GEOMOPS_HD static Brick pick(int cell, Brick near, Brick far) {
    return {cell < Box::kBrickSide ? near.cells : far.cells, cell < Box::kBrickSide ? near.start : far.start};
  }

  // All of a line's rows are loaded before one is stored, so that the loads overlap.
  GEOMOPS_HD void fill_line(Brick near, Brick far, int first_x, int line, int* out) const {
    const auto rows = make_pack<Box::kMaxSide>([&](int i) {
      const int x = first_x + i;
      return i < box.sides[0] ? index.row_at(pick(x, near, far).place(line + (x & (Box::kBrickSide - 1)))) : -1;
    });
    GEOMOPS_UNROLL
    for (int i = 0; i < Box::kMaxSide; ++i) {
      if (i < box.sides[0]) out[i * box.tap_steps[0] * length] = rows[i];
    }
  }
};

}  // namespace

template <typename Backend>
Tensor Lookup<Backend>::find_rows(const Backend& on, const Tensor& slots, const Tensor& bricks,
                                  const OptionalTensor& order, const Integers& stride, const Tensor& queries,
                                  bool to_cells) {
  const BrickIndex index = index_of(slots, bricks, order, stride);
  FindRows find{index, checked_coordinates(queries, "queries", index.shape), nullptr, nullptr};
  Tensor rows = empty(on, Dtype::int32, {queries.rows()});
  Scratch<int64_t> strides;
  if (to_cells) strides = upload(on, stride);
  find.stride = to_cells ? strides.data() : nullptr;
  find.rows = rows.as<int>();
  parallel_for(on, queries.rows(), find);
  return rows;
}

template <typename Backend>
Tensor Lookup<Backend>::find_neighbours(const Backend& on, const Tensor& slots, const Tensor& bricks,
                                        const OptionalTensor& order, const Integers& stride, const Tensor& centres,
                                        const OptionalTensor& centre_order, const Integers& offsets) {
  const BrickIndex index = index_of(slots, bricks, order, stride);
  const Matrix<const int> points = checked_coordinates(centres, "centres", index.shape);
  if (centre_order) require_like(*centre_order, "centre_order", Dtype::int32, {centres.rows()});
  Tensor neighbours = empty(on, Dtype::int32, {checked_taps(offsets, index.shape), centres.rows()});
  const Table table{index, points, centre_order ? centre_order->as<int>() : nullptr, centres.rows(),
                    neighbours.as<int>()};
  if (const std::optional<Box> box = Box::of(offsets, index.shape)) {
    parallel_for(on, table.length, FindBox{table, *box});
  } else {
    const auto steps = upload(on, offsets);
    const FindEachTap find(table, steps.data(), neighbours.rows());
    parallel_for(on, find.items(), find);
  }
  return neighbours;
}

template struct Lookup<Backend>;

}  // namespace geomops::sparsetensor
