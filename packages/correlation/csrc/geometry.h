// The sizes of a call, and views of its tensors.
#pragma once

#include <cstdint>

#include "geomops/core/macros.h"

namespace geomops::correlation {

// The settings along the height or the width. Positions and shifts are small enough to add in 32 bits.
struct Axis {
  int size, windows;  // of an input and of the result
  int kernel, patch, stride, padding, dilation, spacing;

  GEOMOPS_HD bool has(int position) const { return unsigned(position) < unsigned(size); }
  // The number of negative shifts, or of positive ones when seen from input2.
  GEOMOPS_HD int before(bool mirrored = false) const { return mirrored ? patch / 2 : (patch - 1) / 2; }
  GEOMOPS_HD int shift(int index) const { return (index - before()) * spacing; }

  // The position under a window's tap, or -1 in the padding.
  GEOMOPS_HD int position(int window, int tap) const {
    const int position = window * stride - padding + tap * dilation;
    return has(position) ? position : -1;
  }
  // The window that has this tap on `position`, or -1.
  GEOMOPS_HD int window(int position, int tap) const {
    const int start = position + padding - tap * dilation, window = stride == 1 ? start : start / stride;
    return start >= 0 && window * stride == start && window < windows ? window : -1;
  }
  bool is_pointwise() const { return kernel == 1 && stride == 1 && padding == 0; }
};

struct Geometry {
  int batch, channels;
  Axis y, x;

  // Whether each window is one pixel and each pixel one window, which makes the result the 1x1 cost volume.
  bool is_pointwise() const { return y.is_pointwise() && x.is_pointwise(); }
  int64_t image_elements() const { return int64_t{batch} * channels * y.size * x.size; }
  int64_t volume_elements() const { return int64_t{batch} * y.patch * x.patch * y.size * x.size; }
};

// [batch, channel, y, x]
template <typename T>
struct Image {
  T* data;
  int64_t batch_stride, channel_stride, y_stride, x_stride;

  GEOMOPS_HD T& operator()(int n, int channel, int y, int x) const {
    return data[n * batch_stride + channel * channel_stride + y * y_stride + x * x_stride];
  }
};

// [batch, vertical shift, horizontal shift, y, x]
template <typename T>
struct Volume {
  T* data;
  int64_t batch_stride, i_stride, j_stride, y_stride, x_stride;

  GEOMOPS_HD T& operator()(int n, int i, int j, int y, int x) const {
    return data[n * batch_stride + i * i_stride + j * j_stride + y * y_stride + x * x_stride];
  }
};

// Takes a number apart into mixed-radix digits, lowest first.
template <typename Number>
struct Digits {
  Number rest;

  GEOMOPS_HD int take(int radix) {
    if (radix == 1) return 0;
    const Number number = rest;
    rest = number / Number(radix);
    return int(number - rest * Number(radix));
  }
};

}  // namespace geomops::correlation
