// The matrix product under both CPU kernels. A tile of sums, a few rows by one or two vectors, stays in registers for
// the whole depth. It is written once with vector extensions and compiled for each vector width.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include "geomops/core/math.h"
#include "geomops/core/view.h"

namespace geomops::conv {

// The right-hand matrix is stored as panels of this many columns, each contiguous.
template <typename W>
constexpr int kPanel = 128 / sizeof(W);

// sums(targets[r], c) += the sum over k of left(r, k) * right(k, c). Without `targets`, row r goes to row r.
// The rows of `right` and `sums` are padded to whole panels, and the padding of `sums` is overwritten.
template <typename W>
struct Product {
  int rows, depth, columns;
  Matrix<const W> left;
  const W* right;
  int64_t panel_stride;
  Matrix<W> sums;
  const int* targets;
};

// Zeros that start on a cache line, for the operands of a Product.
template <typename W>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(new (kLine) W[count]()) {}
  W* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Delete {
    void operator()(W* data) const { ::operator delete[](data, kLine); }
  };
  std::unique_ptr<W[], Delete> data_;
};

namespace detail {

// Adds the columns from `column` on that kVectors vectors hold.
template <int kRows, int kVectors, int kBytes, typename W>
__attribute__((always_inline)) inline void add_strip(const Product<W> product, int column) {
  typedef W Vector __attribute__((vector_size(kBytes), aligned(alignof(W)), may_alias));
  const W* const panel = product.right + column / kPanel<W> * product.panel_stride + column % kPanel<W>;
  for (int first = 0; first < product.rows; first += kRows) {
    const W* left[kRows];
    Vector tile[kRows][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      left[r] = &product.left(std::min(first + r, product.rows - 1), 0);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) tile[r][v] = Vector{};
    }
    for (int64_t k = 0; k < product.depth; ++k) {
      const Vector* const right = reinterpret_cast<const Vector*>(panel + k * kPanel<W>);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) tile[r][v] += left[r][k * product.left.column_stride] * right[v];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      if (first + r >= product.rows) break;
      const int target = product.targets ? product.targets[first + r] : first + r;
      Vector* const sums = reinterpret_cast<Vector*>(&product.sums(target, 0) + column);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) sums[v] += tile[r][v];
    }
  }
}

template <int kRows, int kBytes, typename W>
__attribute__((always_inline)) inline void add_tiles(const Product<W>& product) {
  constexpr int kLanes = kBytes / sizeof(W);
  int column = 0;
  for (; column + kLanes < product.columns; column += 2 * kLanes) add_strip<kRows, 2, kBytes>(product, column);
  if (column < product.columns) add_strip<8, 1, kBytes>(product, column);
}

#ifdef __x86_64__
template <typename W>
__attribute__((target("avx512f,fma"), noinline)) void add_with_avx512(const Product<W>& product) {
  add_tiles<8, 64>(product);
}

template <typename W>
__attribute__((target("avx2,fma"), noinline)) void add_with_avx2(const Product<W>& product) {
  add_tiles<6, 32>(product);
}
#endif

template <typename W>
__attribute__((noinline)) void add_portably(const Product<W>& product) {
  add_tiles<6, 16>(product);
}

}  // namespace detail

template <typename W>
void add_product(const Product<W>& product) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return detail::add_with_avx512(product);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return detail::add_with_avx2(product);
#endif
  detail::add_portably(product);
}

}  // namespace geomops::conv
