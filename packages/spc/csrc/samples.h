// The samples of a trilinear interpolation: for each, the rows of its cell's corners and their weights.
#pragma once

#include <cmath>

#include "cells.h"
#include "geomops/core/columns.h"

namespace geomops::spc {

// The weights of a cell's corners at one position. Each is a product of a factor for every axis.
template <typename W>
struct Stencil {
  W offsets[3];  // from the first corner, in cells
  W cells_per_unit;

  // The weight of corner j, differentiated along `axes`.
  GEOMOPS_HD W weight(int j, int axes) const {
    const auto factor = [&](int axis) {
      const int bit = 4 >> axis;
      if (axes & bit) return j & bit ? cells_per_unit : -cells_per_unit;
      return j & bit ? offsets[axis] : 1 - offsets[axis];
    };
    return factor(0) * factor(1) * factor(2);
  }
};

// Samples are numbered as the rows of `coords` would be if its first two axes were one.
class Samples {
 public:
  Samples(const Tensor& coords, const Tensor& pidx, const Tensor& point_hierarchy, const Tensor& trinkets,
          int64_t corners, int level)
      : coords_(coords.data),
        strides_{coords.strides[0], coords.strides[1], coords.strides[2]},
        is_double_(coords.dtype == Dtype::float64),
        pidx_(pidx.indices("pidx")),
        trinkets_(trinkets.indices("trinkets")),
        cells_(point_hierarchy, "point_hierarchy"),
        corners_(checked_count(corners, "corners")),
        cells_per_unit_(std::ldexp(1.f, checked_level(level) - 1)) {
    require(is_double_ || coords.dtype == Dtype::float32, "coords is ", coords.dtype, ", expected float32 or float64");
    require(coords.shape.axes == 3 && coords.shape[2] == 3, "coords has shape ", coords.shape, ", expected [n, S, 3]");
    require_like(pidx, "pidx", pidx.dtype, {coords.rows()});
    require_like(trinkets, "trinkets", trinkets.dtype, {cells_.size(), 8});
    per_row_ = checked_count(coords.shape[1], "samples");
    size_ = checked_count(checked_count(coords.rows(), "samples") * int64_t{per_row_}, "samples");
  }

  GEOMOPS_HD int size() const { return size_; }
  GEOMOPS_HD int corners() const { return corners_; }
  GEOMOPS_HD int row_of(int sample) const { return per_row_ == 1 ? sample : sample / per_row_; }
  GEOMOPS_HD int place_in_row(int sample) const { return sample - row_of(sample) * per_row_; }

  // The sample's point index, or -1.
  GEOMOPS_HD int node(int sample) const {
    const int64_t index = pidx_(row_of(sample));
    return index == -1 ? -1 : static_cast<int>(checked_index(index, cells_.size(), "pidx", row_of(sample)));
  }

  GEOMOPS_HD int corner(int node, int j) const {
    return static_cast<int>(checked_index(trinkets_(node, j), corners_, "trinkets", node));
  }

  // All eight are loaded before any is checked, so that the loads overlap.
  GEOMOPS_HD Pack<int, 8> corners_of(int node) const {
    const auto rows = make_pack<8>([&](int j) { return trinkets_(node, j); });
    uint64_t largest = 0;
    GEOMOPS_UNROLL
    for (int j = 0; j < 8; ++j) largest = std::max<uint64_t>(largest, rows[j]);
    checked_index(largest, corners_, "trinkets", node);
    return make_pack<8>([&](int j) { return static_cast<int>(rows[j]); });
  }

  template <typename W>
  GEOMOPS_HD Stencil<W> stencil(int sample, int node) const {
    return is_double_ ? stencil_from<W, double>(sample, cells_[node]) : stencil_from<W, float>(sample, cells_[node]);
  }

 private:
  // The product and the inner difference are exact, so an offset is rounded once, however deep the level.
  template <typename W, typename Position>
  GEOMOPS_HD Stencil<W> stencil_from(int sample, Cell cell) const {
    using Exact = decltype(W() + Position());
    const Position* position =
        static_cast<const Position*>(coords_) + row_of(sample) * strides_[0] + place_in_row(sample) * strides_[1];
    const Exact scale = cells_per_unit_;
    const auto offset = [&](int axis, int first) { return W(position[axis * strides_[2]] * scale + (scale - first)); };
    return {{offset(0, cell.x), offset(1, cell.y), offset(2, cell.z)}, cells_per_unit_};
  }

  const void* coords_;
  int64_t strides_[3];
  bool is_double_;
  Indices pidx_, trinkets_;
  Cells cells_;
  int corners_, per_row_, size_;
  float cells_per_unit_;
};

}  // namespace geomops::spc
