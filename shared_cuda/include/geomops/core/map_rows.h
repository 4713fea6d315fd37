// map_rows(on, rows, width, body, out) stores body(row, columns), a pack, in every part of every row of `out`.
// With a further argument `place`, a permutation, that row goes to out[place(row)].
#pragma once

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"

namespace geomops {

struct InPlace {
  GEOMOPS_HD int64_t operator()(int64_t row) const { return row; }
};

#ifdef __CUDACC__

namespace detail {

constexpr int kRowsPerTeam = 2;

// A team takes kRowsPerTeam rows and loads them all before it stores one, to keep more bytes in flight.
template <typename Columns, typename Body, typename Out, typename Place>
__global__ void __launch_bounds__(Teams::kThreads)
    map_rows_kernel(int64_t rows, Teams teams, const __grid_constant__ Body body, Matrix<Out> out,
                    const __grid_constant__ Place place) {
  begin_kernel();
  const Columns columns = teams.mine<Columns>();
  const int64_t first = int64_t{teams.tile()} * teams.count * kRowsPerTeam + threadIdx.y;
  if (columns.first >= teams.columns || first >= rows) return;
  const auto row = [&](int i) { return min(first + i * teams.count, rows - 1); };
  const auto targets = make_pack<kRowsPerTeam>([&](int i) { return int64_t{place(row(i))}; });
  const auto packs = make_pack<kRowsPerTeam>([&](int i) { return body(row(i), columns); });
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) {
    if (first + i * teams.count < rows) columns.store(out, targets[i], packs[i]);
  }
}

}  // namespace detail

template <typename T, typename Body, typename Out, typename Place = InPlace>
void map_rows(const Cuda& on, int64_t rows, const RowWidth<T>& width, const Body& body, Matrix<Out> out,
              const Place& place = {}) {
  if (width.columns == 0) return;
  dispatch_columns(width, [&](auto type) {
    using Columns = typename decltype(type)::type;
    const Teams teams(width.columns, Columns::kCount);
    const Grid grid{ceil_div(rows, teams.count * detail::kRowsPerTeam) * teams.chunks, teams.block()};
    launch<detail::map_rows_kernel<Columns, Body, Out, Place>>(on, grid, rows, teams, body, out, place);
  });
}

#else

template <typename T, typename Body, typename Out, typename Place = InPlace>
void map_rows(const Cpu& on, int64_t rows, const RowWidth<T>& width, const Body& body, Matrix<Out> out,
              const Place& place = {}) {
  for_items(on, Ranges(on, rows, width.columns), [=](int64_t row) {
    for_columns(width, [&](const auto& columns) { columns.store(out, place(row), body(row, columns)); });
  });
}

#endif

}  // namespace geomops
