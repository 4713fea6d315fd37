// A segmented reduction on CUDA for groups that are all known to be short, such as a mesh's. See reduce.h.
//
// A team takes one whole group, so nothing is cut or joined: one launch, and no scratch space. Latency is hidden
// by resident warps: a larger batch of rows measured slower, since it costs registers.
#pragma once

#include "geomops/core/launch.cuh"
#include "geomops/group/reduce_cuda.cuh"

namespace geomops::detail {

constexpr int kShortGroup = 64;

template <typename Columns, typename Reducer>
__global__ void __launch_bounds__(Teams::kThreads)
    reduce_short_kernel(const __grid_constant__ Reducer reducer, const __grid_constant__ Segments segments,
                        Teams teams) {
  begin_kernel();
  const Columns columns = teams.mine<Columns>();
  const int group = teams.tile() * teams.count + threadIdx.y;
  if (group >= segments.groups || columns.first >= teams.columns) return;
  const int begin = segments.starts[group], end = segments.starts[group + 1];
  auto states = Walker<Reducer, Columns>::identity();
#pragma unroll 1
  for (int first = begin; first < end; first += kRowsInFlight) {
    // Past the end, the last row is fetched again, from the cache, and left out of the result.
    const auto rows = make_pack<kRowsInFlight>([&](int i) { return segments.slots[min(first + i, end - 1)].row; });
    const auto fetched = make_pack<kRowsInFlight>([&](int i) { return reducer.fetch(rows[i], columns); });
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < Columns::kCount; ++j) {
        if (first + i < end) Reducer::merge(states[j], reducer.lift(fetched[i], j, rows[i]));
      }
    }
  }
  reducer.finish(group, end - begin, columns, states);
}

}  // namespace geomops::detail

namespace geomops {

// As reduce_segments(), given that no group has more than `longest` slots.
template <typename T, typename Reducer>
void reduce_bounded_segments(const Cuda& on, const Segments& segments, int longest, const RowWidth<T>& width,
                             const Reducer& reducer) {
  if (longest > detail::kShortGroup || width.columns == 0) return reduce_segments(on, segments, width, reducer);
  dispatch_columns(width, [&](auto type) {
    using Columns = typename decltype(type)::type;
    const Teams teams(width.columns, Columns::kCount);
    const Grid grid{int64_t{ceil_div(segments.groups, teams.count)} * teams.chunks, teams.block()};
    launch<detail::reduce_short_kernel<Columns, Reducer>>(on, grid, reducer, segments, teams);
  });
}

}  // namespace geomops
