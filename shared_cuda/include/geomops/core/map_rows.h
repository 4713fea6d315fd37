// map_rows(on, rows, width, body, out) stores body(row, columns), a pack, in every part of every row of `out`.
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"

namespace geomops {

#ifdef __CUDACC__

namespace detail {

constexpr int kRowsPerTeam = 2;

// A team takes kRowsPerTeam rows and loads them all before it stores one, to keep more bytes in flight.
template <typename Columns, typename Body, typename Out>
__global__ void __launch_bounds__(Teams::kThreads)
    map_rows_kernel(int64_t rows, Teams teams, const __grid_constant__ Body body, Matrix<Out> out) {
  begin_kernel();
  const Columns columns = teams.mine<Columns>();
  const int64_t first = int64_t{teams.tile()} * teams.count * kRowsPerTeam + threadIdx.y;
  if (columns.first >= teams.columns || first >= rows) return;
  const auto packs =
      make_pack<kRowsPerTeam>([&](int i) { return body(min(first + i * teams.count, rows - 1), columns); });
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
    if (first + i * teams.count < rows) columns.store(out, first + i * teams.count, packs[i]);
  }
}

template <typename Columns, typename Body, typename Out>
void map_rows_with(const Cuda& on, int64_t rows, int columns, const Body& body, Matrix<Out> out) {
  const Teams teams(columns, Columns::kCount);
  const Grid grid{ceil_div(rows, teams.count * kRowsPerTeam) * teams.chunks, teams.block()};
  launch<map_rows_kernel<Columns, Body, Out>>(on, grid, rows, teams, body, out);
}

}  // namespace detail

template <typename T, typename Body, typename Out>
void map_rows(const Cuda& on, int64_t rows, const RowWidth<T>& width, const Body& body, Matrix<Out> out) {
  if (width.columns == 0) return;
  if (width.aligned) {
    detail::map_rows_with<PackedColumns<RowWidth<T>::kVector>>(on, rows, width.columns, body, out);
  } else {
    detail::map_rows_with<SpacedColumns<4>>(on, rows, width.columns, body, out);
  }
}

#else

template <typename T, typename Body, typename Out>
void map_rows(const Cpu& on, int64_t rows, const RowWidth<T>& width, const Body& body, Matrix<Out> out) {
  for_items(on, Ranges(on, rows, width.columns), [=](int64_t row) {
    for_columns(width, [&](const auto& columns) { columns.store(out, row, body(row, columns)); });
  });
}

#endif

}  // namespace geomops
