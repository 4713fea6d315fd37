// The columns of a matrix that one thread works on. A functor takes a `Columns` argument and loads and stores
// through it, so it is written once and serves vector accesses, odd widths and any strides, on both devices.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "geomops/core/dtype.h"
#include "geomops/core/math.h"
#include "geomops/core/view.h"

namespace geomops {

constexpr int kVectorBytes = 16;

template <typename T, int N>
struct alignas(sizeof(T) * N % kVectorBytes == 0 ? kVectorBytes : alignof(T)) Pack {
  T values[N];

  GEOMOPS_HD T& operator[](int i) { return values[i]; }
  GEOMOPS_HD const T& operator[](int i) const { return values[i]; }
};

// The pack of element(0), element(1), ...
template <int N, typename Element>
GEOMOPS_HD auto make_pack(const Element& element) {
  Pack<decltype(element(0)), N> pack;
  GEOMOPS_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = element(i);
  return pack;
}

// N adjacent columns of matrices with unit column stride. On CUDA their rows are also 16-byte aligned.
template <int N>
struct PackedColumns {
  static constexpr int kCount = N;
  int first;

#ifdef __CUDACC__
  template <typename T>
  using Vector = std::conditional_t<sizeof(T) * N % sizeof(uint4) == 0, uint4, uint2>;
  template <typename T>
  using Vectors = Pack<Vector<T>, sizeof(T) * N / sizeof(Vector<T>)>;
#endif

  template <typename T>
  GEOMOPS_HD auto load(const Matrix<T>& matrix, int64_t row) const {
    const T* source = address(matrix, row);
#ifdef __CUDA_ARCH__
    // Copied as whole vectors: a pack of 16-bit values would otherwise take a register for each.
    const Vectors<T> vectors = *reinterpret_cast<const Vectors<T>*>(source);
    return bit_cast<Pack<std::remove_const_t<T>, N>>(vectors);
#else
    return make_pack<N>([=](int i) { return source[i]; });
#endif
  }

  template <typename T>
  GEOMOPS_HD void store(const Matrix<T>& matrix, int64_t row, const Pack<T, N>& pack) const {
    T* target = address(matrix, row);
#ifdef __CUDA_ARCH__
    // Results are marked as streaming, which leaves the cache to the rows that are being gathered.
    const auto vectors = bit_cast<Vectors<T>>(pack);
    GEOMOPS_UNROLL
    for (int i = 0; i < sizeof(pack) / sizeof(Vector<T>); ++i)
      __stcs(reinterpret_cast<Vector<T>*>(target) + i, vectors[i]);
#else
    memcpy(target, &pack, sizeof(pack));
#endif
  }

  // As load(), for values that are only indexed. The host then reads them in place, which saves a copy.
  template <typename T>
  GEOMOPS_HD auto view(const Matrix<T>& matrix, int64_t row) const {
#ifdef __CUDACC__
    return load(matrix, row);
#else
    return address(matrix, row);
#endif
  }

  template <typename T>
  GEOMOPS_HD T* address(const Matrix<T>& matrix, int64_t row) const {
    return matrix.data + row * matrix.row_stride + first;
  }
};

// Up to N columns, `step` apart and below `end`, of any matrices. Those past the end load as zero.
template <int N>
struct SpacedColumns {
  static constexpr int kCount = N;
  int first, step, end;

  template <typename T>
  GEOMOPS_HD auto load(const Matrix<T>& matrix, int64_t row) const {
    using Value = std::remove_const_t<T>;
    return make_pack<N>([&](int i) { return has(i) ? Value(matrix(row, first + i * step)) : Value{}; });
  }

  template <typename T>
  GEOMOPS_HD void store(const Matrix<T>& matrix, int64_t row, const Pack<T, N>& pack) const {
    GEOMOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      if (has(i)) matrix(row, first + i * step) = pack[i];
    }
  }

  template <typename T>
  GEOMOPS_HD auto view(const Matrix<T>& matrix, int64_t row) const {
    return load(matrix, row);
  }

  GEOMOPS_HD bool has(int i) const { return i == 0 || first + i * step < end; }
};

// The width of the rows in a call, and which accesses all of its matrices allow. T is their narrowest type.
template <typename T>
struct RowWidth {
  static constexpr int kVector = kVectorBytes / sizeof(T);
  // 8-byte values would gain too little to pay for compiling every loop again.
  static constexpr bool kWorthPacking = sizeof(T) < 8;
  int columns;
  bool adjacent, aligned;

  template <typename... Elements>
  explicit RowWidth(int columns, const Matrix<Elements>&... matrices)
      : columns(columns),
        adjacent((... && (matrices.column_stride == 1))),
        aligned(adjacent && columns % kVector == 0 && (... && has_aligned_rows(matrices))) {}

 private:
  template <typename Element>
  static bool has_aligned_rows(const Matrix<Element>& matrix) {
    return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride * sizeof(Element)) % kVectorBytes == 0;
  }
};

#ifdef __CUDACC__

// A team is the `lanes` threads (threadIdx.x) that work on one row, and a block holds `count` teams
// (threadIdx.y). Teams need not be whole warps, so no width wastes lanes. Rows too wide for a team are cut into
// `chunks`, which go to consecutive blocks.
struct Teams {
  static constexpr int kThreads = 256, kMaxLanes = 64;
  int columns, chunks, lanes, count;

  Teams(int columns, int columns_per_lane) : columns(columns) {
    const int packs = ceil_div(columns, columns_per_lane);
    chunks = ceil_div(packs, kMaxLanes);
    lanes = ceil_div(packs, chunks);
    count = kThreads / lanes;
  }

  dim3 block() const { return dim3(lanes, count); }
  __device__ int chunk() const { return blockIdx.x % unsigned(chunks); }
  // The number of this block among those of its chunk.
  __device__ int tile() const { return blockIdx.x / unsigned(chunks); }

  // This thread's columns. The last chunk may leave a lane none, which shows as first >= columns.
  template <typename Columns>
  __device__ Columns mine() const {
    const int lane = threadIdx.x, first = chunk() * lanes * Columns::kCount;
    if constexpr (std::is_same_v<Columns, PackedColumns<Columns::kCount>>) {
      return {first + lane * Columns::kCount};
    } else {
      return {first + lane, lanes, columns};
    }
  }
};

// Calls body(Type<Columns>{}) with the widest accesses that the rows allow.
template <typename T, typename Body>
void dispatch_columns(const RowWidth<T>& width, const Body& body) {
  if constexpr (RowWidth<T>::kWorthPacking) {
    if (width.aligned) return body(Type<PackedColumns<RowWidth<T>::kVector>>{});
  }
  body(Type<SpacedColumns<4>>{});
}

#else

// Loads nothing, but asks for the start of each row that it is shown to be brought into the cache.
struct PrefetchColumns {
  static constexpr int kCount = 1;
  int columns;

  template <typename T>
  auto view(const Matrix<T>& matrix, int64_t row) const {
    constexpr int kLine = 64 / sizeof(T);
    for (int column = 0; column < columns && column < 4 * kLine; column += kLine)
      __builtin_prefetch(&matrix(row, column), 0, 2);
    return Pack<std::remove_const_t<T>, kCount>{};
  }
};

// Calls body(columns) until a row is covered: 64 columns at a time, then 16, then the rest, kSpaced at a time.
template <int kSpaced = 4, typename T, typename Body>
void for_columns(const RowWidth<T>& width, const Body& body) {
  int first = 0;
  if constexpr (RowWidth<T>::kWorthPacking) {
    for (; width.adjacent && first + 64 <= width.columns; first += 64) body(PackedColumns<64>{first});
    for (; width.adjacent && first + 16 <= width.columns; first += 16) body(PackedColumns<16>{first});
  }
  for (; first < width.columns; first += kSpaced) body(SpacedColumns<kSpaced>{first, 1, width.columns});
}

#endif

}  // namespace geomops
