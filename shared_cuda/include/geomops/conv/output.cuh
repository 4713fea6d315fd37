// How a forward kernel's sums go from registers to memory.
#pragma once

#include "geomops/conv/packing.cuh"
#include "geomops/ptx/prefetch.cuh"

namespace geomops::conv {

// A contiguous matrix, of which a lane takes N adjacent columns at a time.
template <typename T>
struct Runs {
  T* data;
  int columns;

  template <int N>
  __device__ auto load(int row, int first) const {
    const T* const source = data + int64_t{row} * columns + first;
    if (is_aligned<N>()) return PackedColumns<N>{0}.load(Matrix<const T>{source}, 0);
    return make_pack<N>([&](int i) { return source[min(i, columns - first - 1)]; });
  }

  template <int N>
  __device__ void store(int row, int first, const Pack<T, N>& values) const {
    T* const target = data + int64_t{row} * columns + first;
    if (is_aligned<N>()) return PackedColumns<N>{0}.store(Matrix<T>{target}, 0, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < columns - first) target[i] = values[i];
    }
  }

 private:
  template <int N>
  __device__ bool is_aligned() const {
    return (columns % N | reinterpret_cast<uintptr_t>(data) % kVectorBytes) == 0;
  }
};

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

  // Brings into the L2 cache what `store` will read for these outputs of a row.
  __device__ void prefetch(int row, int first, int count, const Carry& carry) const {
    const auto fetch = [&](const auto* matrix) {
      for (int column = first; matrix && column < min(first + count, columns); column += 64 / sizeof(*matrix)) {
        ptx::prefetch_to_l2(matrix + int64_t{row} * columns + column);
      }
    };
    if (row >= 0) fetch(carry.from), fetch(carry.to ? nullptr : residual);
  }

  // Applies the epilogue to N adjacent outputs of a row, and writes them. Row -1 is padding.
  template <int N>
  __device__ void store(int row, int first, Pack<float, N> sums, const Carry& carry = {}) const {
    if (row < 0 || first >= columns) return;
    if (carry.from) sums = plus(sums, Runs<const float>{carry.from, columns}.template load<N>(row, first));
    if (carry.to) return Runs<float>{carry.to, columns}.store(row, first, sums);
    if (lines) {
      const auto mine = *reinterpret_cast<const Pack<float2, N>*>(lines + first);
      sums = make_pack<N>([&](int i) { return fmaf(sums[i], mine[i].x, mine[i].y); });
    }
    if (residual) sums = plus(sums, Runs<const T>{residual, columns}.template load<N>(row, first));
    if (relu) sums = make_pack<N>([&](int i) { return sums[i] < 0 ? 0 : sums[i]; });
    Runs<T>{data, columns}.store(row, first, make_pack<N>([&](int i) { return T(sums[i]); }));
  }

  // The same for the upper or lower row of a lane's sums over four blocks of eight lines.
  __device__ void store(int row, int first, const float (*blocks)[4], int lower, const Carry& carry) const {
    store(row, first, make_pack<8>([&](int i) { return blocks[i / 2][2 * lower + i % 2]; }), carry);
  }

 private:
  template <int N, typename Value>
  __device__ static Pack<float, N> plus(const Pack<float, N>& sums, const Pack<Value, N>& values) {
    return make_pack<N>([&](int i) { return sums[i] + widen(values[i]); });
  }
};

}  // namespace geomops::conv
