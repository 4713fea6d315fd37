#include "geomops/core/atomics.h"
#include "geomops/core/map_rows.h"
#include "grids.h"

namespace geomops::sparsetensor {
namespace {

// As an unsigned number, -1 is above every row.
struct ClearCells {
  uint32_t* row_of_cell;

  GEOMOPS_HD void operator()(int64_t cell) const { row_of_cell[cell] = UINT32_MAX; }
};

struct ClaimCells {
  Matrix<const int> coordinates;
  Shape shape;
  uint32_t* row_of_cell;
  int64_t* cell_of_row;

  GEOMOPS_HD void operator()(int64_t row) const {
    int64_t cell = 0;
    for (int column = 0; column < shape.axes; ++column) {
      cell = cell * shape.sizes[column] + checked_index(coordinates(row, column), shape.sizes[column], "indices", row);
    }
    cell_of_row[row] = cell;
    atomic::lower_to(row_of_cell + cell, static_cast<uint32_t>(row));
  }
};

// A row of the result is one channel of one sample, so writes are whole vectors. A block takes a few adjacent channels,
// which share the sectors that it reads.
template <typename T>
struct FillPlane {
  Matrix<const T> rows;
  Matrix<const int> row_of_cell;
  uint32_t count;
  int channels;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t plane, const Columns& columns) const {
    const auto sources = columns.view(row_of_cell, plane / channels);
    const int channel = static_cast<int>(plane % channels);
    return make_pack<Columns::kCount>(
        [&](int i) { return static_cast<uint32_t>(sources[i]) < count ? rows(sources[i], channel) : T{}; });
  }
};

template <typename T>
struct ReadCell {
  Matrix<const T> first_sample;  // [cells, channels]
  int64_t sample_stride, cells;
  const int* row_of_cell;
  const int64_t* cell_of_row;

  template <typename Columns>
  GEOMOPS_HD Pack<T, Columns::kCount> operator()(int64_t row, const Columns& columns) const {
    const int64_t cell = cell_of_row[row];
    if (row_of_cell[cell] != row) return {};
    Matrix<const T> sample = first_sample;
    sample.data += cell / cells * sample_stride;
    return columns.load(sample, cell % cells);
  }
};

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Dense<Backend>::place_rows(const Backend& on, const Tensor& coordinates,
                                                      const Integers& shape) {
  require(shape.size() >= 1 && shape.size() <= kMaxAxes, "spatial_shape has ", shape.size() - 1,
          " axes, expected at most ", kMaxAxes - 1);
  Shape sizes{checked_count(shape[0], "samples")};
  int64_t cells = 1;
  for (; sizes.axes < static_cast<int>(shape.size()); ++sizes.axes) {
    sizes.sizes[sizes.axes] = checked_count(shape[sizes.axes], "cells on an axis");
    cells = checked_count(cells * shape[sizes.axes], "cells in a dense sample");
  }
  const int rows = checked_count(coordinates.rows(), "rows");
  require_like(coordinates, "indices", Dtype::int32, {rows, sizes.axes});
  Tensor row_of_cell = empty(on, Dtype::int32, {shape[0], cells}), cell_of_row = empty(on, Dtype::int64, {rows});
  parallel_for(on, shape[0] * cells, ClearCells{row_of_cell.as<uint32_t>()});
  parallel_for(
      on, rows,
      ClaimCells{coordinates.matrix<const int>(), sizes, row_of_cell.as<uint32_t>(), cell_of_row.as<int64_t>()});
  return {std::move(row_of_cell), std::move(cell_of_row)};
}

template <typename Backend>
Tensor Dense<Backend>::to_planes(const Backend& on, const Tensor& rows, const Tensor& row_of_cell) {
  require_axes(rows, "features", 2);
  const int count = checked_count(rows.rows(), "rows"), channels = checked_count(rows.columns(), "channels");
  const int cells = checked_count(row_of_cell.columns(), "cells in a dense sample");
  require_like(row_of_cell, "row_of_cell", Dtype::int32, {row_of_cell.rows(), cells});
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor planes = empty(on, rows.dtype, {row_of_cell.rows(), channels, cells});
    const FillPlane<T> fill{rows.matrix<const T>(), row_of_cell.matrix<const int>(), uint32_t(count), channels};
    const Matrix<T> out{planes.as<T>(), cells};
    map_rows(on, row_of_cell.rows() * channels, RowWidth<T>(cells, fill.row_of_cell, out), fill, out);
    return planes;
  });
}

template <typename Backend>
Tensor Dense<Backend>::from_planes(const Backend& on, const Tensor& planes, const Tensor& row_of_cell,
                                   const Tensor& cell_of_row) {
  require_axes(planes, "the gradient", 3);
  const int rows = checked_count(cell_of_row.rows(), "rows"), channels = checked_count(planes.columns(), "channels");
  const int* const firsts = contiguous_ints(row_of_cell, "row_of_cell", {planes.rows(), planes.shape[2]});
  require_contiguous(cell_of_row, "cell_of_row", Dtype::int64, {rows});
  return dispatch_floating(planes.dtype, "the gradient", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, planes.dtype, {rows, channels});
    const Matrix<const T> first_sample{planes.as<const T>(), planes.strides[2], planes.strides[1]};
    const ReadCell<T> read{first_sample, planes.strides[0], planes.shape[2], firsts, cell_of_row.as<const int64_t>()};
    const RowWidth<T> width(channels, first_sample, planes.matrix<const T>(), out.matrix<T>());
    map_rows(on, rows, width, read, out.matrix<T>());
    return out;
  });
}

template struct Dense<Backend>;

}  // namespace geomops::sparsetensor
