#include "grids.h"

#include <climits>

#include "bricks.h"
#include "geomops/group/by_index.h"
#include "geomops/group/by_rows.h"

namespace geomops::sparsetensor {
namespace {

constexpr int kMaxGridAxes = 4;

// Calls body(Fixed<axes>{}), so that loops over the axes unroll and points stay in registers.
template <typename Body>
auto dispatch_axes(const Tensor& coordinates, const Body& body) {
  const int64_t axes = coordinates.columns() - 1;
  require(coordinates.dtype == Dtype::int32 && coordinates.shape.axes == 2 && axes >= 1 && axes <= kMaxGridAxes,
          "indices is ", coordinates.dtype, " of shape ", coordinates.shape, ", expected int32 with 2 to ",
          1 + kMaxGridAxes, " columns");
  if (axes == 1) return body(Fixed<1>{});
  if (axes == 2) return body(Fixed<2>{});
  return axes == 3 ? body(Fixed<3>{}) : body(Fixed<4>{});
}

template <int N>
Pack<int, N> per_axis(const Integers& values, const char* name, int least) {
  require(values.size() == N, name, " has ", values.size(), " values, expected ", N);
  for (const int64_t each : values) {
    require(each >= least && each <= INT_MAX, name, " has the value ", each, ", expected ", least, " to ", INT_MAX);
  }
  return make_pack<N>([&](int axis) { return static_cast<int>(values[axis]); });
}

template <int N>
int taps_of(const Pack<int, N>& size) {
  int taps = 1;
  for (int axis = 0; axis < N; ++axis) taps = checked_count(int64_t{taps} * size[axis], "taps");
  return taps;
}

// Sliding a window. A pair is an input row and a tap that lead to an output. The pairs are counted, listed, and sorted
// by their outputs, each of which then fills its own column of the table.

template <int N>
struct Window {
  Matrix<const int> rows;
  Pack<int, 1 + N> last;  // the highest batch index, and the highest output on each axis
  Pack<int, N> size, stride, padding, dilation;
  bool transposed;

  // The output that has this input under this tap, on one axis, or -1.
  GEOMOPS_HD int output(int axis, int input, int tap) const {
    const int64_t shift = int64_t{tap} * dilation[axis] - padding[axis];
    int64_t output = transposed ? int64_t{input} * stride[axis] + shift : input - shift;
    if (output < 0) return -1;
    if (!transposed) {
      // It is at most an int32 plus the padding, and a 64-bit division would take several times as long.
      const uint32_t dividend = static_cast<uint32_t>(output), divisor = stride[axis];
      if (dividend % divisor != 0) return -1;
      output = dividend / divisor;
    }
    return output <= last[1 + axis] ? static_cast<int>(output) : -1;
  }

  GEOMOPS_HD bool is_in_batch(int64_t row) const { return rows(row, 0) >= 0 && rows(row, 0) <= last[0]; }
};

template <int N>
struct CountPairs {
  Window<N> window;
  int* counts;

  GEOMOPS_HD void operator()(int64_t row) const {
    int pairs = window.is_in_batch(row);
    GEOMOPS_UNROLL
    for (int axis = 0; axis < N; ++axis) {
      const int input = window.rows(row, 1 + axis);
      int taps = 0;
      for (int tap = 0; tap < window.size[axis]; ++tap) taps += window.output(axis, input, tap) >= 0;
      pairs *= taps;
    }
    counts[row] = pairs;
  }
};

// Apart from counting, since a running sum asks for each size several times.
struct StartPairs {
  const int* counts;
  int* first_pair;

  GEOMOPS_HD uint64_t size(int row) const { return counts[row]; }
  GEOMOPS_HD void visit(int row, uint64_t, uint64_t before) const { first_pair[row] = static_cast<int>(before); }
};

struct alignas(8) Source {
  int row, tap;
};

template <int N>
struct ListPairs {
  Window<N> window;
  const int* first_pair;
  int* outputs;  // [pairs, 1 + N]
  Source* sources;

  GEOMOPS_HD void operator()(int64_t row) const {
    if (!window.is_in_batch(row)) return;
    const auto input = make_pack<1 + N>([&](int column) { return window.rows(row, column); });
    int pair = first_pair[row];
    list<0>(input, input, {static_cast<int>(row), 0}, pair);
  }

  // `output` and the source's tap are settled for the axes before this one.
  template <int kAxis>
  GEOMOPS_HD void list(const Pack<int, 1 + N>& input, Pack<int, 1 + N> output, Source source, int& pair) const {
    if constexpr (kAxis == N) {
      store_row(outputs, pair, Fixed<1 + N>{}, [&](int column) { return output[column]; });
      sources[pair++] = source;
    } else {
      for (int tap = 0; tap < window.size[kAxis]; ++tap) {
        output[1 + kAxis] = window.output(kAxis, input[1 + kAxis], tap);
        if (output[1 + kAxis] < 0) continue;
        list<kAxis + 1>(input, output, {source.row, source.tap * window.size[kAxis] + tap}, pair);
      }
    }
  }
};

template <int N>
struct FillColumns {
  Segments by_output;
  const int* outputs;
  const Source* sources;
  int taps;
  int* coordinates;
  Matrix<int> neighbours;

  GEOMOPS_HD void operator()(int64_t output) const {
    const int begin = by_output.starts[output], end = by_output.starts[output + 1];
    const auto point = load_row(outputs, by_output.slots[begin].row, Fixed<1 + N>{});
    store_row(coordinates, output, Fixed<1 + N>{}, [&](int column) { return point[column]; });
    for (int tap = 0; tap < taps; ++tap) neighbours(tap, output) = -1;
    for (int at = begin; at < end; ++at) {
      const Source source = sources[by_output.slots[at].row];
      neighbours(source.tap, output) = source.row;
    }
  }
};

// A thread takes one line of one row's taps, along the last axis. It bisects the rows for the line's start, and the
// line's other taps follow within a few rows. Adjacent threads seek adjacent points, so they read the same rows.
template <int N>
struct SearchLines {
  using Point = Pack<int, 1 + N>;
  const int* coordinates;
  int rows;
  Pack<int, N> size, dilation;
  Matrix<int> neighbours;

  GEOMOPS_HD void operator()(int64_t item) const {
    const int line = static_cast<int>(item / rows), row = static_cast<int>(item % rows);
    Point sought = load_row(coordinates, row, Fixed<1 + N>{});
    bool is_possible = true;
    int rest = line;
    GEOMOPS_UNROLL
    for (int axis = N - 2; axis >= 0; --axis) {
      const int64_t value = shifted(sought, axis, rest % size[axis]);
      is_possible &= fits_int32(value);
      sought[1 + axis] = static_cast<int>(value);
      rest /= size[axis];
    }
    int64_t value = shifted(sought, N - 1, 0);
    for (int tap = 0, at = 0, span = rows; tap < size[N - 1]; ++tap, value += dilation[N - 1]) {
      int found = -1;
      if (is_possible && fits_int32(value)) {
        sought[N] = static_cast<int>(value);
        at += first_where(span, [&](int ahead) { return compare(at + ahead, sought) >= 0; });
        if (at < rows && compare(at, sought) == 0) found = at;
        span = std::min(dilation[N - 1], rows - at);  // no more rows than that fit between two taps
      }
      neighbours(int64_t{line} * size[N - 1] + tap, row) = found;
    }
  }

  GEOMOPS_HD int64_t shifted(const Point& point, int axis, int tap) const {
    return point[1 + axis] + int64_t{tap - size[axis] / 2} * dilation[axis];
  }

  // The sign of the first difference.
  GEOMOPS_HD int compare(int row, const Point& sought) const {
    const Point point = load_row(coordinates, row, Fixed<1 + N>{});
    int sign = 0;
    GEOMOPS_UNROLL
    for (int column = N; column >= 0; --column) {
      if (point[column] != sought[column]) sign = point[column] < sought[column] ? -1 : 1;
    }
    return sign;
  }
};

std::vector<Extent> extents_of(const Integers& shape, size_t columns) {
  require(shape.size() == columns, "the output's shape has ", shape.size(), " sizes, expected ", columns);
  std::vector<Extent> extents;
  for (const int64_t size : shape) {
    require(size >= 1 && size - 1 <= INT_MAX, "the output would have a size of ", size, ", expected 1 to 2^31");
    extents.push_back({0, size - 1});
  }
  return extents;
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Grids<Backend>::slide_window(const Backend& on, const Tensor& coordinates,
                                                        const Integers& shape, const Integers& size,
                                                        const Integers& stride, const Integers& padding,
                                                        const Integers& dilation, bool transposed) {
  return dispatch_axes(coordinates, [&](auto axes) {
    constexpr int N = decltype(axes)::value, kColumns = 1 + N;
    const std::vector<Extent> extents = extents_of(shape, kColumns);
    const Window<N> window{coordinates.matrix<const int>(),
                           make_pack<kColumns>([&](int column) { return static_cast<int>(extents[column].high); }),
                           per_axis<N>(size, "kernel_size", 1),
                           per_axis<N>(stride, "stride", 1),
                           per_axis<N>(padding, "padding", 0),
                           per_axis<N>(dilation, "dilation", 1),
                           transposed};
    const int rows = checked_count(coordinates.rows(), "rows"), taps = taps_of(window.size);
    const Scratch<int> by_row(on, int64_t{rows} * 2);
    int *const counts = by_row.data(), *const first_pair = counts + rows;
    parallel_for(on, rows, CountPairs<N>{window, counts});
    uint64_t total = 0;
    if (rows > 0) running_sum(on, rows, StartPairs{counts, first_pair}, &total);
    const int pairs = checked_count(total, "pairs of an input and an output row");

    // One allocation, since a small scene is bound by the host. The parts with wider elements come first.
    const int64_t output_ints = round_up(int64_t{pairs} * kColumns, 2);
    const Scratch<int> scratch(on, output_ints + int64_t{pairs} * 5 + 1);
    int* const outputs = scratch.data();
    Source* const sources = reinterpret_cast<Source*>(outputs + output_ints);
    Slot* const slots = reinterpret_cast<Slot*>(sources + pairs);
    parallel_for(on, rows, ListPairs<N>{window, first_pair, outputs, sources});
    const Segments by_output =
        sort_rows(on, {outputs, kColumns, 1}, pairs, extents, slots, reinterpret_cast<int*>(slots + pairs));

    Tensor sorted = empty(on, Dtype::int32, {by_output.groups, kColumns});
    Tensor neighbours = empty(on, Dtype::int32, {taps, by_output.groups});
    parallel_for(on, by_output.groups,
                 FillColumns<N>{by_output, outputs, sources, taps, sorted.as<int>(), neighbours.matrix<int>()});
    return std::tuple(std::move(sorted), std::move(neighbours));
  });
}

template <typename Backend>
Tensor Grids<Backend>::search_neighbours(const Backend& on, const Tensor& coordinates, const Integers& size,
                                         const Integers& dilation) {
  return dispatch_axes(coordinates, [&](auto axes) {
    constexpr int N = decltype(axes)::value;
    const int rows = checked_count(coordinates.rows(), "rows");
    const int* const points = contiguous_ints(coordinates, "indices", {rows, 1 + N});
    require(reinterpret_cast<uintptr_t>(points) % kVectorBytes == 0, "indices is not aligned");
    const Pack<int, N> sizes = per_axis<N>(size, "kernel_size", 1), steps = per_axis<N>(dilation, "dilation", 1);
    Tensor neighbours = empty(on, Dtype::int32, {taps_of(sizes), rows});
    parallel_for(on, neighbours.rows() / sizes[N - 1] * rows,
                 SearchLines<N>{points, rows, sizes, steps, neighbours.matrix<int>()});
    return neighbours;
  });
}

template <typename Backend>
Segments Grids<Backend>::sort_rows(const Backend& on, Indices matrix, int rows, const std::vector<Extent>& extents,
                                   Slot* slots, int* starts) {
  return group_by_rows(on, matrix, rows, extents, slots, starts);
}

template struct Grids<Backend>;

}  // namespace geomops::sparsetensor
