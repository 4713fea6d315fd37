// The formula, term by term, for any settings and on both devices. It serves the calls that no banded kernel
// does, and settles every gradient that one of them finds not finite.
#pragma once

#include "geometry.h"
#include "geomops/core/half.h"

namespace geomops::correlation {

// An item is one element of the contiguous result.
template <typename T>
struct PlainForward {
  Geometry geometry;
  Image<const T> input1, input2;
  T* output;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Axis &ys = geometry.y, &xs = geometry.x;
    Digits<int64_t> digits{item};
    const int column = digits.take(xs.windows), row = digits.take(ys.windows);
    const int dx = xs.shift(digits.take(xs.patch)), dy = ys.shift(digits.take(ys.patch)), n = digits.rest;
    Wide<T> sum = 0;
    for (int u = 0; u < ys.kernel; ++u) {
      const int y = ys.position(row, u);
      if (y < 0 || !ys.has(y + dy)) continue;
      for (int v = 0; v < xs.kernel; ++v) {
        const int x = xs.position(column, v);
        if (x < 0 || !xs.has(x + dx)) continue;
        const T *first = &input1(n, 0, y, x), *second = &input2(n, 0, y + dy, x + dx);
        for (int c = 0; c < geometry.channels; ++c) {
          sum += widen(first[c * input1.channel_stride]) * widen(second[c * input2.channel_stride]);
        }
      }
    }
    output[item] = T(sum);
  }
};

// The gradient of one input. An item is one of its elements.
template <typename T>
struct PlainGradient {
  Geometry geometry;
  Volume<const T> grad;
  Image<const T> other;  // the other input
  Image<T> result;
  bool mirrored;  // whether this is input2's gradient, whose partners lie at the opposite shifts

  GEOMOPS_HD T at(int n, int channel, int y, int x) const {
    const Axis &ys = geometry.y, &xs = geometry.x;
    const int sign = mirrored ? -1 : 1;
    Wide<T> sum = 0;
    for (int i = 0; i < ys.patch; ++i) {
      const int other_y = y + sign * ys.shift(i);
      if (!ys.has(other_y)) continue;
      for (int u = 0; u < ys.kernel; ++u) {
        const int row = ys.window(mirrored ? other_y : y, u);
        if (row < 0) continue;
        for (int v = 0; v < xs.kernel; ++v) {
          for (int j = 0; j < xs.patch; ++j) {
            const int other_x = x + sign * xs.shift(j), column = xs.window(mirrored ? other_x : x, v);
            if (!xs.has(other_x) || column < 0) continue;
            sum += widen(grad(n, i, j, row, column)) * widen(other(n, channel, other_y, other_x));
          }
        }
      }
    }
    return T(sum);
  }

  GEOMOPS_HD void operator()(int64_t item) const {
    Digits<int64_t> digits{item};
    const int x = digits.take(geometry.x.size), y = digits.take(geometry.y.size);
    const int channel = digits.take(geometry.channels), n = digits.rest;
    result(n, channel, y, x) = at(n, channel, y, x);
  }
};

// The gradients that a call wants: one input's, or both.
template <typename T>
struct Gradients {
  PlainGradient<T> of[2];
  int count;
};

}  // namespace geomops::correlation
