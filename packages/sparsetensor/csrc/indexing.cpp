#include "build_index.h"
#include "geomops/core/upload.h"
#include "geomops/group/number.h"

namespace geomops::sparsetensor {
namespace {

struct RoundedPoints {
  Matrix<const int> rows;
  const int64_t* stride;

  GEOMOPS_HD int64_t operator()(int64_t row, int column) const {
    return column == 0 ? rows(row, 0) : round_down(rows(row, column), static_cast<int>(stride[column - 1]));
  }
};

// Sum number row * taps + tap is that row plus that tap's offset.
struct ShiftedPoints {
  Matrix<const int> rows;
  const int64_t* offsets;
  int taps, axes;
  const int* chosen;  // the sums to use, or null for all

  GEOMOPS_HD int64_t operator()(int64_t item, int column) const {
    const int sum = chosen ? chosen[item] : static_cast<int>(item);
    return rows(sum / taps, column) + (column == 0 ? 0 : offsets[int64_t{sum % taps} * axes + column - 1]);
  }
};

struct ChooseOnGrid {
  ShiftedPoints sums;
  const int64_t* stride;
  int* chosen;

  GEOMOPS_HD bool marked(int sum) const {
    for (int axis = 0; axis < sums.axes; ++axis) {
      if (stride[axis] > 1 && sums(sum, 1 + axis) % stride[axis] != 0) return false;
    }
    return true;
  }
  GEOMOPS_HD void visit(int sum, bool on_grid, int number) const {
    if (on_grid) chosen[number] = sum;
  }
};

struct IndexedPoints {
  BrickIndex index;
  const int* points;

  explicit IndexedPoints(const BuiltIndex& built) : index(built.index), points(built.points.as<const int>()) {}

  GEOMOPS_HD int place(int64_t item) const {
    return index.shape.with_columns([&](auto columns) {
      const auto point = load_row(points, item, columns);
      return index.place(columns, [&](int column) { return point[column]; });
    });
  }
  GEOMOPS_HD void copy(int64_t item, int* coordinates, int64_t row) const {
    index.shape.with_columns([&](auto columns) {
      const auto point = load_row(points, item, columns);
      store_row(coordinates, row, columns, [&](int column) { return point[column]; });
    });
  }
};

struct FillOrder {
  IndexedPoints points;
  int* order;

  GEOMOPS_HD void operator()(int64_t item) const { order[points.place(item)] = static_cast<int>(item); }
};

// Equal points write equal values.
struct FillCoordinates {
  IndexedPoints points;
  int* coordinates;

  GEOMOPS_HD void operator()(int64_t item) const { points.copy(item, coordinates, points.place(item)); }
};

// Where points repeat, the first at each place becomes a row. `inverse` holds places until the last step.
struct Repeats {
  IndexedPoints points;
  int *first, *order, *coordinates;
  int64_t *unique_index, *inverse;
};

struct ClearFirsts : Repeats {
  GEOMOPS_HD void operator()(int64_t place) const { first[place] = INT_MAX; }
};

struct FindFirsts : Repeats {
  GEOMOPS_HD void operator()(int64_t item) const {
    inverse[item] = points.place(item);
    atomic::lower_to(first + inverse[item], static_cast<int>(item));
  }
};

struct NumberFirsts : Repeats {
  GEOMOPS_HD bool marked(int item) const { return first[inverse[item]] == item; }
  GEOMOPS_HD void visit(int item, bool is_first, int row) const {
    if (!is_first) return;
    order[inverse[item]] = row;
    unique_index[row] = item;
    if (coordinates) points.copy(item, coordinates, row);
  }
};

struct FillInverse : Repeats {
  GEOMOPS_HD void operator()(int64_t item) const { inverse[item] = order[inverse[item]]; }
};

// Fills `order` and, unless null, `coordinates`. Returns (unique_index, inverse).
std::tuple<Tensor, Tensor> merge_repeats(const Backend& on, const BuiltIndex& built, int* order, int* coordinates) {
  const int count = static_cast<int>(built.points.rows()), rows = built.census.points;
  Tensor unique_index = empty(on, Dtype::int64, {rows}), inverse = empty(on, Dtype::int64, {count});
  const Scratch<int> first(on, rows);
  const Repeats repeats{IndexedPoints(built),       first.data(),         order, coordinates,
                        unique_index.as<int64_t>(), inverse.as<int64_t>()};
  parallel_for(on, rows, ClearFirsts{repeats});
  parallel_for(on, count, FindFirsts{repeats});
  number_marked(on, count, NumberFirsts{repeats}, nullptr);
  parallel_for(on, count, FillInverse{repeats});
  return {std::move(unique_index), std::move(inverse)};
}

template <typename Source>
std::tuple<Tensor, Tensor, Tensor> derive(const Backend& on, const BrickShape& shape, int count, const Source& source) {
  BuiltIndex built = build_index(on, shape, count, source, Places::spatial);
  require(built.census.low_batch >= 0, "the output would have a coordinate outside the range of int32");
  Tensor coordinates = empty(on, Dtype::int32, {built.census.points, shape.columns});
  parallel_for(on, count, FillCoordinates{IndexedPoints(built), coordinates.as<int>()});
  return {std::move(coordinates), std::move(built.slots), std::move(built.bricks)};
}

}  // namespace

template <typename Backend>
auto Indexing<Backend>::insert_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride,
                                           bool any_batch) -> Inserted {
  const BrickShape shape(stride);
  const Matrix<const int> given = checked_coordinates(coordinates, "coordinates", shape);
  const int count = static_cast<int>(coordinates.rows());
  BuiltIndex built = build_index(on, shape, count, given, Places::spatial);
  require(any_batch || built.census.low_batch >= 0, "coordinates has the batch index ", built.census.low_batch,
          " in its first column, expected at least 0. Is the batch column missing?");
  Tensor order = empty(on, Dtype::int32, {built.census.points});
  OptionalTensor unique_index, inverse;
  if (built.census.points == count) {
    parallel_for(on, count, FillOrder{IndexedPoints(built), order.as<int>()});
  } else {
    Tensor distinct = empty(on, Dtype::int32, {built.census.points, shape.columns});
    std::tie(unique_index, inverse) = merge_repeats(on, built, order.as<int>(), distinct.as<int>());
    built.points = std::move(distinct);
  }
  return {std::move(built.points), std::move(built.slots),  std::move(built.bricks),
          std::move(order),        std::move(unique_index), std::move(inverse)};
}

template <typename Backend>
std::tuple<Tensor, Tensor> Indexing<Backend>::distinct_rows(const Backend& on, const Tensor& rows) {
  require(rows.shape.axes == 2 && rows.columns() > 0, "rows has shape ", rows.shape, ", expected [N, W] with W > 0");
  const BrickShape shape(Integers(checked_count(rows.columns(), "columns") - 1, 1));
  const Matrix<const int> given = checked_coordinates(rows, "rows", shape);
  const BuiltIndex built = build_index(on, shape, static_cast<int>(rows.rows()), given, Places::arbitrary);
  const Scratch<int> order(on, built.census.points);
  return merge_repeats(on, built, order.data(), nullptr);
}

template <typename Backend>
auto Indexing<Backend>::stride_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride)
    -> Derived {
  const BrickShape shape(stride);
  const Matrix<const int> rows = checked_coordinates(coordinates, "coordinates", shape);
  const auto strides = upload(on, stride);
  return derive(on, shape, static_cast<int>(coordinates.rows()), RoundedPoints{rows, strides.data()});
}

template <typename Backend>
auto Indexing<Backend>::expand_coordinates(const Backend& on, const Tensor& coordinates, const Integers& stride,
                                           const Integers& offsets, bool on_grid) -> Derived {
  const BrickShape shape(stride);
  const Matrix<const int> rows = checked_coordinates(coordinates, "coordinates", shape);
  const int taps = checked_taps(offsets, shape);
  int count = checked_count(coordinates.rows() * taps, "rows times kernel taps");
  const auto steps = upload(on, offsets);
  ShiftedPoints sums{rows, steps.data(), taps, shape.columns - 1, nullptr};
  const Scratch<int> chosen(on, on_grid ? count : 0);
  if (on_grid) {
    const auto strides = upload(on, stride);
    number_marked(on, count, ChooseOnGrid{sums, strides.data(), chosen.data()}, &count);
    sums.chosen = chosen.data();
  }
  return derive(on, shape, count, sums);
}

template struct Indexing<Backend>;

}  // namespace geomops::sparsetensor
