// The passes of sweep.h on the CPU. The rows are cut into parts whatever the number of threads, and a row is one
// vectorised loop over its columns.
#pragma once

#include <vector>

#include "sweep.h"

namespace geomops::sparsetensor {
namespace detail {

struct Parts {
  int rows, columns, length, count;

  Parts(int rows, int columns)
      : rows(rows), columns(columns), length(std::max(256, ceil_div(rows, 1024))), count(ceil_div(rows, length)) {}

  // Adds each part to its [kSumCount, columns] of `sums`.
  template <typename P>
  void run(const Cpu& on, const P& pass, typename P::W* sums) const {
    std::vector<typename P::W> constants(int64_t{P::kConstantCount} * columns);
    for (int column = 0; column < columns; ++column) {
      const typename P::Constants each = pass.constants(column);
      for (int64_t k = 0; k < P::kConstantCount; ++k) constants[k * columns + column] = each[k];
    }
    for_items(on, Ranges(on, count, int64_t{length} * columns), [&](int64_t part) {
      run_part(pass, part, constants.data(), P::kReduces ? sums + part * P::kSumCount * columns : nullptr);
    });
  }

 private:
  template <typename P, typename W>
  void run_part(const P pass, int part, const W* constants, W* sums) const {
    using T = typename P::Element;
    const int64_t width = columns;
    // Rows that stand in for an input that is null or strided, and for a null `out`.
    std::vector<T> spare((P::kInputCount + 1) * width, T{});
    for (int first = part * length, row = first; row < std::min(first + length, rows); ++row) {
      const auto inputs = make_pack<P::kInputCount>([&](int k) -> const T* {
        const Matrix<const T> input = pass.inputs[k];
        if (input && input.column_stride == 1) return &input(row, 0);
        for (int column = 0; input && column < width; ++column) spare[k * width + column] = input(row, column);
        return &spare[k * width];
      });
      T* const out = pass.out ? &pass.out(row, 0) : &spare[P::kInputCount * width];
      const W seen = row - first + 1;
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int64_t column = 0; column < width; ++column) {
        const auto values = make_pack<P::kInputCount>([&](int k) { return widen(inputs[k][column]); });
        const auto mine = make_pack<P::kConstantCount>([&](int k) { return constants[k * width + column]; });
        if constexpr (P::kReduces) {
          auto each = make_pack<P::kSumCount>([&](int k) { return sums[k * width + column]; });
          out[column] = T(pass(values, mine, each, seen));
          GEOMOPS_UNROLL
          for (int k = 0; k < P::kSumCount; ++k) sums[k * width + column] = each[k];
        } else {
          out[column] = T(pass(values, mine));
        }
      }
    }
  }
};

}  // namespace detail

template <typename T, typename Map>
void map_columns(const Cpu& on, int rows, const RowWidth<T>& width, const Map& map) {
  if (width.columns > 0) detail::Parts(rows, width.columns).run(on, map, nullptr);
}

template <typename T, typename Reduction, typename Map>
void reduce_then_map(const Cpu& on, int rows, const RowWidth<T>& width, const Reduction& reduction, const Map& map) {
  constexpr int64_t kSums = Reduction::kSumCount;
  if (width.columns == 0) return;
  const detail::Parts parts(rows, width.columns);
  std::vector<Wide<T>> partial(parts.count * kSums * width.columns);
  parts.run(on, reduction, partial.data());
  for_items(on, Ranges(on, width.columns, parts.count), [&](int column) {
    typename Reduction::Sums sums{};
    for (int part = 0; part < parts.count; ++part) {
      const auto sum = [&](int k) { return partial[(part * kSums + k) * width.columns + column]; };
      sums = Reduction::merge(sums, make_pack<kSums>(sum));
    }
    reduction.finish(column, sums);
  });
  map_columns(on, rows, width, map);
}

}  // namespace geomops::sparsetensor
