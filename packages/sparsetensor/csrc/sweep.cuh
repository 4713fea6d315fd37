// The passes of sweep.h on CUDA. A block owns a chunk of columns and a part of the rows, and a thread keeps the same
// columns throughout, so that their constants and sums stay in registers. Parts are interleaved: all blocks move
// through the rows together, and a map, which goes backwards, starts on what the pass before it left in the cache.
//
// Few rows are not cut into parts but into many narrow chunks. A block then has its columns to itself, and reduces,
// finishes and maps them in one launch instead of three.
#pragma once

#include "sweep.h"

namespace geomops::sparsetensor {
namespace detail {

constexpr int kSweepThreads = 512, kMaxLanes = 32, kLoadsAhead = 8, kFewRows = 8192;

// The rows that one thread visits.
struct Walk {
  int first, step, count;

  __device__ int row(int visit) const { return first + visit * step; }
};

// One thread's share of a pass: its columns of some rows, loaded kAhead rows at a time. Returns the columns' sums.
template <int kAhead, typename P, typename Columns, typename ConstantsOf>
__device__ __forceinline__ auto sweep(const P& pass, const Columns& columns, const Walk& walk,
                                      const ConstantsOf& constants_of) {
  using T = typename P::Element;
  using W = typename P::W;
  constexpr int N = Columns::kCount;
  const auto constants = make_pack<N>(constants_of);
  Pack<typename P::Sums, N> sums{};
  for (int done = 0; done < walk.count; done += kAhead) {
    const auto loaded = make_pack<kAhead>([&](int ahead) {
      const int row = walk.row(done + ahead < walk.count ? done + ahead : done);
      return make_pack<P::kInputCount>(
          [&](int k) { return pass.inputs[k] ? columns.load(pass.inputs[k], row) : Pack<T, N>{}; });
    });
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      if (done + ahead >= walk.count) break;
      const auto results = make_pack<N>([&](int i) {
        const auto values = make_pack<P::kInputCount>([&](int k) { return widen(loaded[ahead][k][i]); });
        if constexpr (P::kReduces) {
          return T(pass(values, constants[i], sums[i], W(done + ahead + 1)));
        } else {
          return T(pass(values, constants[i]));
        }
      });
      if (pass.out) columns.store(pass.out, walk.row(done + ahead), results);
    }
  }
  return sums;
}

// The number of a thread's i-th column.
template <int N>
__device__ int column_of(const PackedColumns<N>& columns, int i) {
  return columns.first + i;
}

template <int N>
__device__ int column_of(const SpacedColumns<N>& columns, int i) {
  return columns.first + i * columns.step;
}

// A team of `lanes` threads (threadIdx.x) works on a chunk of a row, and a block has `teams` of them (threadIdx.y).
struct Tiling {
  int rows, columns, chunks, lanes, teams, parts;

  Tiling(const Cuda& on, int rows, int columns, int columns_per_lane, bool whole_columns)
      : rows(rows), columns(columns) {
    const int packs = ceil_div(columns, columns_per_lane);
    chunks = ceil_div(packs, whole_columns ? 2 : kMaxLanes);
    lanes = ceil_div(packs, chunks);
    teams = kSweepThreads / lanes;
    const int most = whole_columns ? 1 : std::max(1, chip(on).multiprocessors / chunks);
    parts = std::min(most, ceil_div(rows, teams * 4));
  }

  Grid grid() const { return {int64_t{chunks} * parts, dim3(lanes, teams)}; }
  __device__ int part() const { return blockIdx.x / unsigned(chunks); }

  template <typename Columns>
  __device__ int first_column() const {
    return blockIdx.x % unsigned(chunks) * lanes * Columns::kCount;
  }

  template <typename Columns>
  __device__ Columns mine() const {
    if constexpr (std::is_same_v<Columns, PackedColumns<Columns::kCount>>) {
      return {first_column<Columns>() + int(threadIdx.x) * Columns::kCount};
    } else {
      return {first_column<Columns>() + int(threadIdx.x), lanes, columns};
    }
  }

  __device__ Walk walk(bool backwards) const {
    const int first = part() * teams + threadIdx.y, step = parts * teams, count = ceil_div(max(rows - first, 0), step);
    return backwards ? Walk{rows - 1 - first, -step, count} : Walk{first, step, count};
  }
};

// Each of the block's columns has its constants worked out by one thread.
template <typename Columns, typename P>
__device__ __forceinline__ auto sweep_block(const Tiling& tiling, const P& pass) {
  __shared__ typename P::Constants constants[kMaxLanes * Columns::kCount];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, first = tiling.first_column<Columns>();
  if (thread < tiling.lanes * Columns::kCount) {
    constants[thread] = pass.constants(min(first + thread, tiling.columns - 1));
  }
  __syncthreads();
  const Columns columns = tiling.mine<Columns>();
  Walk walk = tiling.walk(!P::kReduces);
  if (columns.first >= tiling.columns) walk.count = 0;
  return sweep<kLoadsAhead / P::kInputCount>(pass, columns, walk,
                                             [&](int i) { return constants[column_of(columns, i) - first]; });
}

// Merges the sums of all teams into the first team's, as a tree.
template <typename Reduction, typename Sums, int N>
__device__ __forceinline__ void merge_teams(Pack<Sums, N>& sums) {
  __shared__ Sums passed[N][kSweepThreads / 2];
  const int lane = threadIdx.x, team = threadIdx.y, lanes = blockDim.x;
  for (int left = blockDim.y; left > 1; left = ceil_div(left, 2)) {
    const int staying = ceil_div(left, 2);
    if (team >= staying && team < left) {
#pragma unroll
      for (int i = 0; i < N; ++i) passed[i][(team - staying) * lanes + lane] = sums[i];
    }
    __syncthreads();
    if (team < left - staying) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] = Reduction::merge(sums[i], passed[i][team * lanes + lane]);
    }
    __syncthreads();
  }
}

template <typename Columns, typename Map>
__global__ void __launch_bounds__(kSweepThreads) map_columns_kernel(Tiling tiling, const __grid_constant__ Map map) {
  begin_kernel();
  sweep_block<Columns>(tiling, map);
}

// Writes each part's sums to `partial`. If that is null, there is one part, and the block does all the rest.
template <typename Columns, typename Reduction, typename Map>
__global__ void __launch_bounds__(kSweepThreads)
    reduce_columns_kernel(Tiling tiling, const __grid_constant__ Reduction reduction,
                          Matrix<typename Reduction::Sums> partial, const __grid_constant__ Map map) {
  __shared__ typename Reduction::Sums totals[kMaxLanes * Columns::kCount];
  begin_kernel();
  auto sums = sweep_block<Columns>(tiling, reduction);
  merge_teams<Reduction>(sums);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, first = tiling.first_column<Columns>();
  if (threadIdx.y == 0) {
#pragma unroll
    for (int i = 0; i < Columns::kCount; ++i) totals[column_of(tiling.mine<Columns>(), i) - first] = sums[i];
  }
  __syncthreads();
  if (thread < min(tiling.lanes * Columns::kCount, tiling.columns - first)) {
    if (partial) {
      partial(tiling.part(), first + thread) = totals[thread];
    } else {
      reduction.finish(first + thread, totals[thread]);
    }
  }
  if (partial) return;
  __syncthreads();
  sweep_block<Columns>(tiling, map);
}

// A lane has one column, and the teams share its parts.
template <typename Reduction>
__global__ void __launch_bounds__(kSweepThreads)
    finish_columns_kernel(Tiling tiling, const __grid_constant__ Reduction reduction,
                          Matrix<typename Reduction::Sums> partial) {
  begin_kernel();
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  Pack<typename Reduction::Sums, 1> sums{};
#pragma unroll 4
  for (int part = threadIdx.y; part < tiling.parts; part += blockDim.y) {
    sums[0] = Reduction::merge(sums[0], partial(part, min(column, tiling.columns - 1)));
  }
  merge_teams<Reduction>(sums);
  if (threadIdx.y == 0 && column < tiling.columns) reduction.finish(column, sums[0]);
}

}  // namespace detail

template <typename T, typename Map>
void map_columns(const Cuda& on, int rows, const RowWidth<T>& width, const Map& map) {
  if (width.columns == 0) return;
  dispatch_columns(width, [&](auto type) {
    using Columns = typename decltype(type)::type;
    const detail::Tiling tiling(on, rows, width.columns, Columns::kCount, false);
    launch<detail::map_columns_kernel<Columns, Map>>(on, tiling.grid(), tiling, map);
  });
}

template <typename T, typename Reduction, typename Map>
void reduce_then_map(const Cuda& on, int rows, const RowWidth<T>& width, const Reduction& reduction, const Map& map) {
  using Sums = typename Reduction::Sums;
  constexpr int kFinishLanes = 8;
  if (width.columns == 0) return;
  dispatch_columns(width, [&](auto type) {
    using Columns = typename decltype(type)::type;
    const bool few = rows <= detail::kFewRows;
    const detail::Tiling tiling(on, rows, width.columns, Columns::kCount, few);
    const Scratch<Sums> scratch(on, few ? 0 : int64_t{tiling.parts} * width.columns);
    const Matrix<Sums> partial{scratch.data(), width.columns};
    launch<detail::reduce_columns_kernel<Columns, Reduction, Map>>(on, tiling.grid(), tiling, reduction, partial, map);
    if (few) return;
    const Grid finish{ceil_div(width.columns, kFinishLanes), dim3(kFinishLanes, detail::kSweepThreads / kFinishLanes)};
    launch<detail::finish_columns_kernel<Reduction>>(on, finish, tiling, reduction, partial);
    launch<detail::map_columns_kernel<Columns, Map>>(on, tiling.grid(), tiling, map);
  });
}

}  // namespace geomops::sparsetensor
