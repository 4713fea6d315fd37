// Operands as the fast kernels take them. They count in granules of 16 bytes, and in slabs of four granules.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/columns.h"
#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::conv {

using Granule = uint4;
constexpr int kSlab = 4;

template <typename T>
constexpr int kPerGranule = sizeof(Granule) / sizeof(T);

// Where granule `granule` of line `line` lies among lines of one slab each. The XOR spreads eight lines over all the
// banks of shared memory, and is the 64-byte swizzle of wgmma.
GEOMOPS_HD int in_slab(int line, int granule) { return line * kSlab + (granule ^ (line >> 1 & 3)); }

// Rows of whole, aligned granules.
struct Rows {
  const char* data;
  uint32_t stride;  // in bytes
  int granules;

  __device__ const Granule* at(int row) const {
    return reinterpret_cast<const Granule*>(data + uint64_t{uint32_t(row)} * stride);
  }
  // The rest of each row.
  __device__ Rows from(int granule) const { return {data + granule * sizeof(Granule), stride, granules - granule}; }
};

// Rows of T, counted in the granules of Operand that they fill in shared memory: as they are, or widened to floats.
template <typename T, typename Operand>
struct StagedRows : Rows {
  static constexpr int kGrowth = sizeof(Operand) / sizeof(T);

  static StagedRows of(const Rows& rows) { return {{rows.data, rows.stride, rows.granules * kGrowth}}; }

  __device__ StagedRows from(int granule) const {
    return {{data + granule * (sizeof(Granule) / kGrowth), stride, granules - granule}};
  }
  // The first granule of a row, or zeros.
  __device__ void copy(Granule* target, int row, bool valid) const {
    if constexpr (kGrowth == 1) {
      ptx::copy_async<16>(target, at(row), valid);
    } else {
      ptx::copy_as_floats<4>(target, reinterpret_cast<const T*>(at(row)), valid);
    }
  }
};

namespace detail {

template <typename T>
struct PadRow {
  Matrix<const T> source;
  int columns, granules;
  Pack<T, kPerGranule<T>>* padded;

  __device__ void operator()(int64_t item) const {
    const int64_t row = item / granules;
    const int first = static_cast<int>(item - row * granules) * kPerGranule<T>;
    padded[item] = make_pack<kPerGranule<T>>([&](int i) { return first + i < columns ? source(row, first + i) : T{}; });
  }
};

}  // namespace detail

// A matrix as Rows: in place if its layout allows, or else a copy padded with zeros.
class AlignedRows : public Rows {
 public:
  template <typename T>
  AlignedRows(const Cuda& on, const Matrix<const T>& matrix, int rows, int columns) {
    granules = ceil_div(columns, kPerGranule<T>);
    require(granules <= UINT32_MAX / sizeof(Granule), "a row has ", columns, " channels, expected under 4 GiB of them");
    if (RowWidth<T>(columns, matrix).aligned && matrix.row_stride * sizeof(T) <= UINT32_MAX) {
      data = reinterpret_cast<const char*>(matrix.data), stride = matrix.row_stride * sizeof(T);
      return;
    }
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    const Matrix<const Bits> bits{reinterpret_cast<const Bits*>(matrix.data), matrix.row_stride, matrix.column_stride};
    copy_ = Scratch<Granule>(on, int64_t{rows} * granules);
    auto* const padded = reinterpret_cast<Pack<Bits, kPerGranule<T>>*>(copy_.data());
    parallel_for(on, int64_t{rows} * granules, detail::PadRow<Bits>{bits, columns, granules, padded});
    data = reinterpret_cast<const char*>(padded), stride = granules * sizeof(Granule);
  }

 private:
  Scratch<Granule> copy_;
};

}  // namespace geomops::conv
