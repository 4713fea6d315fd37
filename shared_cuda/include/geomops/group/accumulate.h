// A sum over a raw index without sorting it, for inputs too small or narrow to repay the sort. On CUDA it adds
// atomically, so its rounding varies from run to run. On the CPU it is one loop, in input order.
#pragma once

#include <type_traits>

#include "geomops/core/map_rows.h"
#include "geomops/core/tensor.h"
#include "geomops/group/segments.h"
#include "geomops/group/sum.h"

namespace geomops {

#ifdef __CUDACC__

namespace detail {

template <typename T, int N>
__device__ void add_atomically(T* target, const Pack<T, N>& pack) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(target + i, pack[i]);
}

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
__device__ inline void add_atomically(float* target, const Pack<float, 4>& pack) {
  atomicAdd(reinterpret_cast<float4*>(target), bit_cast<float4>(pack));
}
#endif

// A team adds one row. Unaligned rows get a lane a column, so that neighbouring lanes share a memory sector.
template <typename Columns, typename Make, typename Terms>
__global__ void __launch_bounds__(Teams::kThreads)
    add_rows_kernel(int count, Teams teams, const __grid_constant__ Make make, const __grid_constant__ Terms terms,
                    Matrix<typename Terms::Value> totals, int* sizes) {
  begin_kernel();
  const Columns columns = teams.mine<Columns>();
  const int item = teams.tile() * teams.count + threadIdx.y;
  if (item >= count || columns.first >= teams.columns) return;
  const Slot slot = make(item);
  const auto fetched = terms.fetch(slot.row, columns);
  add_atomically(&totals(slot.group, columns.first),
                 make_pack<Columns::kCount>([&](int i) { return terms.lift(fetched, i, slot.row); }));
  if (sizes && columns.first == 0) atomicAdd(sizes + slot.group, 1);
}

template <typename T, typename Make, typename Terms>
void add_rows(const Cuda& on, int count, const RowWidth<T>& width, const Make& make, const Terms& terms,
              Matrix<Wide<T>> totals, int* sizes) {
  const auto with = [&](auto type) {
    using Columns = typename decltype(type)::type;
    const Teams teams(width.columns, Columns::kCount);
    const Grid grid{int64_t{ceil_div(count, teams.count)} * teams.chunks, teams.block()};
    launch<add_rows_kernel<Columns, Make, Terms>>(on, grid, count, teams, make, terms, totals, sizes);
  };
  // Only float32 has a vector atomic, and a lane that adds more than one vector would split its sectors.
  if constexpr (std::is_same_v<Wide<T>, float>) {
    if (width.aligned && chip(on).compiled_for >= 90) return with(Type<PackedColumns<4>>{});
  }
  with(Type<SpacedColumns<1>>{});
}

}  // namespace detail

#else

namespace detail {

template <typename T, typename Make, typename Terms>
void add_rows(const Cpu& on, int count, const RowWidth<T>& width, const Make& make, const Terms& terms,
              Matrix<Wide<T>> totals, int* sizes) {
  const auto add_all = [&](auto for_parts) {
    for_items(on, Ranges::whole(count), [=](int64_t item) {
      const Slot slot = make(item);
      for_parts([&](const auto& columns) {
        const auto fetched = terms.fetch(slot.row, columns);
        const auto added =
            make_pack<std::decay_t<decltype(columns)>::kCount>([&](int i) { return terms.lift(fetched, i, slot.row); });
        Wide<T>* const total = &totals(slot.group, columns.first);
        GEOMOPS_UNROLL
        for (int i = 0; i < columns.kCount; ++i) total[i] += added[i];
      });
      if (sizes) ++sizes[slot.group];
    });
  };
  if (width.columns == 1) return add_all([](const auto& body) { body(PackedColumns<1>{0}); });
  add_all([=](const auto& body) { for_columns<1>(width, body); });
}

}  // namespace detail

#endif

namespace detail {

template <typename T>
struct FinishTotals {
  Matrix<const Wide<T>> totals;
  const int* sizes;
  SumResult<T> result;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t group, const Columns& columns) const {
    return result(group, sizes ? sizes[group] : 0, columns, columns.load(totals, group));
  }
};

struct Ones {
  using Value = int;

  template <typename Columns>
  GEOMOPS_HD int fetch(int, const Columns&) const {
    return 1;
  }
  GEOMOPS_HD int lift(int one, int, int) const { return one; }
};

}  // namespace detail

// The number of slots in each group, among make(0), ..., make(count - 1).
template <typename Backend, typename Make>
Scratch<int> count_groups(const Backend& on, int count, int groups, const Make& make) {
  Scratch<int> sizes(on, groups);
  zero(on, sizes.data(), groups);
  detail::add_rows(on, count, RowWidth<int>(1), make, detail::Ones{}, Matrix<int>{sizes.data(), 1}, nullptr);
  return sizes;
}

// Gives what reduce_segments() would for the slots make(0), ..., make(count - 1), none of them dropped.
// `sum.out` is contiguous.
template <typename Backend, typename T, typename Make, typename Terms>
void accumulate(const Backend& on, int count, int groups, const RowWidth<T>& width, const Make& make,
                const Sum<T, Terms>& sum) {
  if (width.columns == 0) return;
  constexpr bool kInPlace = std::is_same_v<T, Wide<T>>;
  const int64_t elements = int64_t{groups} * width.columns;
  const Scratch<Wide<T>> wide(on, kInPlace ? 0 : elements);
  const Scratch<int> sizes(on, sum.result.mean ? groups : 0);
  const Matrix<Wide<T>> totals{kInPlace ? reinterpret_cast<Wide<T>*>(sum.out.data) : wide.data(), width.columns};
  zero(on, totals.data, elements);
  if (sizes.data()) zero(on, sizes.data(), groups);
  detail::add_rows(on, count, width, make, static_cast<const Terms&>(sum), totals, sizes.data());
  if (!kInPlace || sum.result.mean || sum.result.initial) {
    map_rows(on, groups, width, detail::FinishTotals<T>{totals, sizes.data(), sum.result}, sum.out);
  }
}

}  // namespace geomops
