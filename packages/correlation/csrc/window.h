// Any kernel size, stride, padding and dilation is a sum over windows of the 1x1 cost volume. sum_windows() sums
// pixels into windows or, transposed, gives each pixel the sum of the windows that hold it. Its target is contiguous.
#pragma once

#include <algorithm>
#include <vector>

#include "geometry.h"
#include "geomops/core/half.h"
#include "geomops/core/parallel_for.h"

namespace geomops::correlation {

#ifdef __CUDACC__

// An item is one position in several planes, which share the work of finding its taps.
template <typename From, typename To, bool kTransposed>
struct WindowSum {
  static constexpr int kPlanes = 9;
  Geometry geometry;
  Volume<const From> source;
  Volume<To> target;

  GEOMOPS_HD static int extent(const Axis& axis) { return kTransposed ? axis.size : axis.windows; }
  GEOMOPS_HD static int tap(const Axis& axis, int at, int index) {
    return kTransposed ? axis.window(at, index) : axis.position(at, index);
  }

  int64_t items() const {
    const Axis &ys = geometry.y, &xs = geometry.x;
    return int64_t{geometry.batch} * ys.patch * ceil_div(xs.patch, kPlanes) * extent(ys) * extent(xs);
  }

  GEOMOPS_HD void operator()(int64_t item) const {
    const Axis &ys = geometry.y, &xs = geometry.x;
    Digits<int64_t> digits{item};
    const int x = digits.take(extent(xs)), y = digits.take(extent(ys));
    const int j = digits.take(ceil_div(xs.patch, kPlanes)) * kPlanes, i = digits.take(ys.patch), n = digits.rest;
    Wide<From> sums[kPlanes] = {};
    for (int u = 0; u < ys.kernel; ++u) {
      const int row = tap(ys, y, u);
      if (row < 0) continue;
      for (int v = 0; v < xs.kernel; ++v) {
        const int column = tap(xs, x, v);
        if (column < 0) continue;
        const From* values = &source(n, i, j, row, column);
        GEOMOPS_UNROLL
        for (int k = 0; k < kPlanes; ++k) sums[k] += j + k < xs.patch ? widen(values[k * source.j_stride]) : 0;
      }
    }
    GEOMOPS_UNROLL
    for (int k = 0; k < kPlanes; ++k) {
      if (j + k < xs.patch) target(n, i, j + k, y, x) = To(sums[k]);
    }
  }
};

template <bool kTransposed, typename From, typename To>
void sum_windows(const Cuda& on, const Geometry& geometry, Volume<const From> source, Volume<To> target) {
  const WindowSum<From, To, kTransposed> sum{geometry, source, target};
  parallel_for(on, sum.items(), sum);
}

#else

template <typename From, typename Sum>
void add_line(const From* source, int64_t source_step, int count, Sum* sums, int64_t sum_step) {
  if (source_step == 1 && sum_step == 1) {
    for (int k = 0; k < count; ++k) sums[k] += widen(source[k]);
  } else {
    for (int k = 0; k < count; ++k) sums[k * sum_step] += widen(source[k * source_step]);
  }
}

// A task takes whole planes, and adds each tap to a whole row at once.
template <bool kTransposed, typename From, typename To>
void sum_windows(const Cpu& on, const Geometry& geometry, Volume<const From> source, Volume<To> target) {
  const Axis ys = geometry.y, xs = geometry.x;
  const int height = kTransposed ? ys.size : ys.windows, width = kTransposed ? xs.size : xs.windows;
  for_items(on, Ranges(on, int64_t{geometry.batch} * ys.patch * xs.patch, int64_t{height} * width), [=](int64_t plane) {
    Digits<int64_t> digits{plane};
    const int j = digits.take(xs.patch), i = digits.take(ys.patch), n = digits.rest;
    std::vector<Wide<From> > sums(width);
    for (int y = 0; y < height; ++y) {
      std::fill(sums.begin(), sums.end(), 0);
      for (int u = 0; u < ys.kernel; ++u) {
        const int row = kTransposed ? ys.window(y, u) : ys.position(y, u);
        for (int v = 0; row >= 0 && v < xs.kernel; ++v) {
          // The windows whose tap v is inside the image, and the pixel under the first of them.
          const int offset = v * xs.dilation - xs.padding, first = ceil_div(std::max(0, -offset), xs.stride);
          const int count = std::min(xs.windows, ceil_div(std::max(0, xs.size - offset), xs.stride)) - first;
          const int pixel = first * xs.stride + offset;
          if (count <= 0) continue;
          if constexpr (kTransposed) {
            add_line(&source(n, i, j, row, first), source.x_stride, count, &sums[pixel], xs.stride);
          } else {
            add_line(&source(n, i, j, row, pixel), source.x_stride * xs.stride, count, &sums[first], 1);
          }
        }
      }
      std::transform(sums.begin(), sums.end(), &target(n, i, j, y, 0), [](auto sum) { return To(sum); });
    }
  });
}

#endif

}  // namespace geomops::correlation
