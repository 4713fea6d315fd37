// Passes over the rows of [N, C] matrices, in which each column has constants of its own.
//
// A *map* stores out(r, c) = pass(the inputs at (r, c), pass.constants(c)). A *reduction* also adds the element to its
// column's `Sums`, which merge() joins and finish(c, sums) puts away. An input or `out` may be null: it then reads as
// zero, or is not stored. The order of the sums depends on the sizes and the chip alone.
#pragma once

#include <vector>

#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

namespace geomops::sparsetensor {

template <typename T, int kInputs, int kConstants, int kSums = 0>
struct Pass {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputCount = kInputs, kConstantCount = kConstants, kSumCount = kSums ? kSums : 1;
  static constexpr bool kReduces = kSums > 0;
  using Values = Pack<W, kInputs>;
  using Constants = Pack<W, kConstants>;
  using Sums = Pack<W, kSumCount>;

  Matrix<const T> inputs[kInputs];
  Matrix<T> out;
};

namespace detail {

// The rows that one thread visits.
struct Walk {
  int first, step, count;

  GEOMOPS_HD int row(int visit) const { return first + visit * step; }
};

// One thread's share of a pass: its columns of some rows, loaded kAhead rows at a time. Returns the columns' sums.
template <int kAhead, typename P, typename Columns, typename ConstantsOf>
GEOMOPS_HD auto sweep(const P& pass, const Columns& columns, const Walk& walk, const ConstantsOf& constants_of) {
  using T = typename P::Element;
  using W = typename P::W;
  constexpr int N = Columns::kCount;
  // An array for each quantity, so that the host can vectorise across columns.
  W constants[P::kConstantCount][N], sums[P::kSumCount][N] = {};
  GEOMOPS_UNROLL
  for (int i = 0; i < N; ++i) {
    const typename P::Constants each = constants_of(i);
    GEOMOPS_UNROLL
    for (int k = 0; k < P::kConstantCount; ++k) constants[k][i] = each[k];
  }
  const auto sums_of = [&](int i) { return make_pack<P::kSumCount>([&](int k) { return sums[k][i]; }); };

  for (int done = 0; done < walk.count; done += kAhead) {
    const auto loaded = make_pack<kAhead>([&](int ahead) {
      const int row = walk.row(done + ahead < walk.count ? done + ahead : done);
      return make_pack<P::kInputCount>(
          [&](int k) { return pass.inputs[k] ? columns.load(pass.inputs[k], row) : Pack<T, N>{}; });
    });
    GEOMOPS_UNROLL
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      if (done + ahead >= walk.count) break;
      const auto results = make_pack<N>([&](int i) {
        const auto values = make_pack<P::kInputCount>([&](int k) { return widen(loaded[ahead][k][i]); });
        const auto mine = make_pack<P::kConstantCount>([&](int k) { return constants[k][i]; });
        if constexpr (P::kReduces) {
          typename P::Sums each = sums_of(i);
          const W result = pass(values, mine, each, W(done + ahead + 1));
          GEOMOPS_UNROLL
          for (int k = 0; k < P::kSumCount; ++k) sums[k][i] = each[k];
          return T(result);
        } else {
          return T(pass(values, mine));
        }
      });
      if (pass.out) columns.store(pass.out, walk.row(done + ahead), results);
    }
  }
  return make_pack<N>(sums_of);
}

// The number of a thread's i-th column.
template <int N>
GEOMOPS_HD int column_of(const PackedColumns<N>& columns, int i) {
  return columns.first + i;
}

template <int N>
GEOMOPS_HD int column_of(const SpacedColumns<N>& columns, int i) {
  return columns.first + i * columns.step;
}

}  // namespace detail

#ifndef __CUDACC__

namespace detail {

// Cuts the rows into parts, whatever the number of threads, and calls take(part, column, sums) for each column of each.
struct Parts {
  int rows, length, count;

  explicit Parts(int rows) : rows(rows), length(std::max(256, ceil_div(rows, 1024))), count(ceil_div(rows, length)) {}

  template <typename P, typename Take>
  void run(const Cpu& on, const RowWidth<typename P::Element>& width, const P& pass, const Take& take) const {
    std::vector<typename P::Constants> constants(width.columns);
    for (int column = 0; column < width.columns; ++column) constants[column] = pass.constants(column);
    for_items(on, Ranges(on, count, int64_t{length} * width.columns), [&, pass](int part) {
      const Walk walk{part * length, 1, std::min(length, rows - part * length)};
      for_columns(width, [&](const auto& columns) {
        const auto sums = sweep<1>(
            pass, columns, walk, [&](int i) { return constants[std::min(column_of(columns, i), width.columns - 1)]; });
        for (int i = 0; i < columns.kCount && column_of(columns, i) < width.columns; ++i) {
          take(part, column_of(columns, i), sums[i]);
        }
      });
    });
  }
};

}  // namespace detail

template <typename T, typename Map>
void map_columns(const Cpu& on, int rows, const RowWidth<T>& width, const Map& map) {
  detail::Parts(rows).run(on, width, map, [](int, int, const auto&) {});
}

// The map may read whatever the reduction stores and finishes.
template <typename T, typename Reduction, typename Map>
void reduce_then_map(const Cpu& on, int rows, const RowWidth<T>& width, const Reduction& reduction, const Map& map) {
  using Sums = typename Reduction::Sums;
  const detail::Parts parts(rows);
  const Scratch<Sums> scratch(on, int64_t{parts.count} * width.columns);
  const Matrix<Sums> partial{scratch.data(), width.columns};
  parts.run(on, width, reduction, [&](int part, int column, const Sums& sums) { partial(part, column) = sums; });
  for_items(on, Ranges(on, width.columns, parts.count), [&](int column) {
    Sums sums{};
    for (int part = 0; part < parts.count; ++part) sums = Reduction::merge(sums, partial(part, column));
    reduction.finish(column, sums);
  });
  map_columns(on, rows, width, map);
}

#endif

}  // namespace geomops::sparsetensor
