// How a forward kernel's sums go from registers to memory.
#pragma once

#include "geomops/conv/packing.cuh"
#include "geomops/ptx/prefetch.cuh"

namespace geomops::conv {

// A lane's part of a result: kRows rows by kRuns runs of N adjacent columns, with a run in each group of columns.
template <int kRows, int kRuns, int N>
struct Patch {
  Pack<int, kRows> rows;  // -1 is padding
  int first;              // column
  Pack<Pack<float, N>, kRows * kRuns> sums;

  // visit(row, the run's distance from `first`, its sums)
  template <typename Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) visit(rows[i % kRows], i / kRows * kColumnGroup, sums[i]);
  }

  // Adds its place in a contiguous matrix. What is outside reads some other place, since a branch between the loads
  // would make each wait for the one before.
  template <typename T>
  __device__ __forceinline__ void add(const T* matrix, int columns) {
    const auto add_with = [&](const auto& load) {
      for_each_run([&](int row, int offset, Pack<float, N>& run) {
        const auto values = load(matrix + int64_t{max(row, 0)} * columns, first + offset);
        run = make_pack<N>([&](int i) { return run[i] + widen(values[i]); });
      });
    };
    if (is_aligned(matrix, columns)) {
      add_with(
          [&](const T* row, int at) { return PackedColumns<N>{min(at, columns - N)}.load(Matrix<const T>{row}, 0); });
    } else {
      add_with(
          [&](const T* row, int at) { return make_pack<N>([&](int i) { return row[min(at + i, columns - 1)]; }); });
    }
  }

  template <typename T>
  __device__ __forceinline__ void write(T* matrix, int columns) {
    const auto write_with = [&](const auto& store) {
      for_each_run([&](int row, int offset, const Pack<float, N>& run) {
        if (row < 0 || first + offset >= columns) return;
        store(matrix + int64_t{row} * columns, first + offset, make_pack<N>([&](int i) { return T(run[i]); }));
      });
    };
    if (is_aligned(matrix, columns)) {
      write_with([](T* row, int at, const Pack<T, N>& run) { PackedColumns<N>{at}.store(Matrix<T>{row}, 0, run); });
    } else {
      write_with([&](T* row, int at, const Pack<T, N>& run) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (i < columns - at) row[at + i] = run[i];
        }
      });
    }
  }

 private:
  __device__ static bool is_aligned(const void* matrix, int columns) {
    return (columns % N | reinterpret_cast<uintptr_t>(matrix) % kVectorBytes) == 0;
  }
};

// The upper or lower row of a lane's sums over four blocks of eight lines, which are eight adjacent outputs.
__device__ __forceinline__ Pack<float, 8> run_of(const float (*blocks)[4], int lower) {
  return make_pack<8>([&](int i) { return blocks[i / 2][2 * lower + i % 2]; });
}

// When several passes each take some of the taps, their sums meet in float32 memory. Either may be null.
struct Carry {
  const float* from = nullptr;  // sums to add
  float* to = nullptr;          // where to leave the sums, unfinished
};

template <typename T>
struct Output {
  T* data;
  const float2* lines;
  const T* residual;
  int columns;
  bool relu;

  Output(const Forward<T>& problem, const PackedWeights& weights)
      : data(problem.out.data),
        lines(weights.lines),
        residual(static_cast<const T*>(problem.epilogue.residual)),
        columns(problem.weight.outputs),
        relu(problem.epilogue.relu) {}

  bool has_epilogue() const { return lines || residual || relu; }
  // Tells the compiler that it has none.
  __device__ Output bare() const {
    Output copy = *this;
    copy.lines = nullptr, copy.residual = nullptr, copy.relu = false;
    return copy;
  }

  // Brings into the L2 cache what `store` will read for these outputs of a row.
  __device__ void prefetch(int row, int first, int count, const Carry& carry) const {
    const auto fetch = [&](const auto* matrix) {
      for (int column = first; matrix && column < min(first + count, columns); column += 64 / sizeof(*matrix)) {
        ptx::prefetch_to_l2(matrix + int64_t{row} * columns + column);
      }
    };
    if (row >= 0) fetch(carry.from), fetch(carry.to ? nullptr : residual);
  }

  // Applies the epilogue to a patch, and writes it. `own_lines` are `lines` from its first column on, or a copy.
  template <int kRows, int kRuns, int N>
  __device__ __forceinline__ void store(Patch<kRows, kRuns, N> patch, const float2* own_lines,
                                        const Carry& carry) const {
    if (carry.from) patch.add(carry.from, columns);
    if (carry.to) return patch.write(carry.to, columns);
    if (lines) {
      patch.for_each_run([&](int, int offset, Pack<float, N>& run) {
        const auto mine = *reinterpret_cast<const Pack<float2, N>*>(own_lines + offset);
        run = make_pack<N>([&](int i) { return fmaf(run[i], mine[i].x, mine[i].y); });
      });
    }
    if (residual) patch.add(residual, columns);
    if (relu) {
      patch.for_each_run(
          [](int, int, Pack<float, N>& run) { run = make_pack<N>([&](int i) { return run[i] < 0 ? 0 : run[i]; }); });
    }
    patch.write(data, columns);
  }

  // The same for N adjacent outputs of a row.
  template <int N>
  __device__ __forceinline__ void store(int row, int first, const Pack<float, N>& sums, const Carry& carry = {}) const {
    if (row >= 0 && first < columns) store(Patch<1, 1, N>{{row}, first, {sums}}, lines + first, carry);
  }
};

}  // namespace geomops::conv
