// The sizes of a look-up, and views of its tensors.
//
// A pixel belongs to the first map, and a cell to a level of the second. A pixel's window is the block of cells around
// its position, and each cell of it is a tap: one dot product. Blending neighbouring taps gives the outputs. A 1-D, or
// flat, look-up is the same with every row as an image of its own, of height 1.
#pragma once

#include <cstdint>

#include "geomops/core/backend.h"
#include "geomops/core/half.h"

namespace geomops::correlation::lookup {

constexpr int kMaxLevels = 32;
constexpr int kMaxCalls = 32;      // in one backward
constexpr int kMaxSide = 1 << 28;  // of a level, so that positions and offsets add in 32 bits
constexpr int kMaxRadius = 1 << 20;
constexpr int kChannelMultiple = 32;         // packed maps are padded with zeros to whole multiples of these
constexpr int kCellMultiple = 8;             // each level on its own
constexpr int kSlabBytes = 64;               // a slab is this much of every cell's channels
constexpr int kPooledLevels = 4;             // the most that a flat look-up takes from the volume of level 0
constexpr int kSpan = 9, kTaps = kSpan + 1;  // the most outputs and taps of a patch, along an axis

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];

  GEOMOPS_HD T& operator[](int i) { return values[i]; }
  GEOMOPS_HD const T& operator[](int i) const { return values[i]; }
};

template <int N, typename T>
GEOMOPS_HD auto& vector_at(T* first) {
  using Plain = Vector<std::remove_const_t<T>, N>;
  return *reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Plain, Plain>*>(first);
}

struct Level {
  int height, width, start;

  GEOMOPS_HD bool has(int y, int x) const { return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width); }
  GEOMOPS_HD int padded_cells() const { return round_up(height * width, kCellMultiple); }
  GEOMOPS_HD int cell(int y, int x) const { return start + y * width + x; }
};

// The levels of one image, one after another.
struct Pyramid {
  int count = 0, cells = 0;
  Level levels[kMaxLevels];
};

// A packed map. A cell's channels are contiguous within a slab, and perhaps across slabs.
template <typename T>
struct Features {
  static constexpr int kSlab = kSlabBytes / sizeof(T);
  T* data;
  int64_t image_stride, slab_stride;
  int cell_stride;

  GEOMOPS_HD T* at(int image, int cell, int channel) const {
    return data + image * image_stride + channel / kSlab * slab_stride + int64_t{cell} * cell_stride + channel % kSlab;
  }
};

// Contiguous [batch, axes, plane], in float32 or float64.
struct Positions {
  const void* data;
  int axes;
  bool is_double;
};

// Part of one level's outputs. Up to radius 4 it is all of them, and a larger window is cut up so that kernels need
// not know its size.
struct Patch {
  int level;
  int dx, dy;         // of the first tap from the position
  int columns, rows;  // of outputs
  int channel;        // of the first output
};

// A pixel, as `coords` and the result number it.
struct Place {
  int n, index;
};

struct Problem {
  int batch, plane;           // of coords and the result
  int images, height, width;  // of the packed first map
  int channels;               // with their padding
  int radius, cuts, span;     // a window has `cuts` patches of `span` outputs along each axis
  bool flat;
  Pyramid pyramid;

  GEOMOPS_HD int side() const { return 2 * radius + 1; }
  GEOMOPS_HD int window_rows() const { return flat ? 1 : side(); }
  GEOMOPS_HD int outputs() const { return pyramid.count * side() * window_rows(); }
  GEOMOPS_HD int patches() const { return pyramid.count * cuts * (flat ? 1 : cuts); }
  GEOMOPS_HD int padded_pixels() const { return round_up(height * width, kCellMultiple); }

  GEOMOPS_HD Patch patch(int number) const {
    int i = 0, j = 0;
    if (cuts > 1) {
      if (!flat) j = number % cuts * span, number /= cuts;
      i = number % cuts * span, number /= cuts;
    }
    const auto within = [&](int rest) { return rest < span ? rest : span; };
    return {number,
            i - radius,
            flat ? 0 : j - radius,
            within(side() - i),
            within(window_rows() - j),
            (number * side() + i) * window_rows() + j};
  }

  GEOMOPS_HD Place place(int image, int pixel) const {
    if (!flat) return {image, pixel};
    const int rows = plane / width, n = image / rows;
    return {n, (image - n * rows) * width + pixel};
  }

  // Where a pixel's output is in the result. The next in j is a plane further, and the next in i a column of planes.
  GEOMOPS_HD int64_t offset(Place place, int channel) const {
    return (int64_t{place.n} * outputs() + channel) * plane + place.index;
  }
  GEOMOPS_HD int64_t column_stride() const { return int64_t{window_rows()} * plane; }
};

template <typename T>
struct Forward {
  Problem problem;
  Positions positions;
  int slope;
  T* result;
};

// The scaled products of every pixel with every cell, or with those of level 0 if the other levels are `pooled` from
// it.
template <typename V>
struct StoredVolume {
  const V* data;
  int64_t columns;
  bool pooled;

  GEOMOPS_HD const V* row(const Problem& problem, Place place) const {
    return data + (int64_t{place.n} * problem.plane + place.index) * columns;
  }
};

template <typename T>
struct Maps {
  Features<const T> first, pyramid;
  Wide<T> scale;
  bool tf32;
};

template <typename T>
struct Backward {
  Problem problem;
  Maps<T> maps;
  int calls;
  const T* grads[kMaxCalls];
  Positions positions[kMaxCalls];
  Wide<T>*first_grad, *pyramid_grad;  // [images, padded pixels or cells, channels], zero at the start, or null
  const double* bound;
};

template <typename T, typename V>
void sample_volume(const Backend& on, const Forward<T>& job, const StoredVolume<V>& volume);

template <typename T>
void multiply_windows(const Backend& on, const Forward<T>& job, const Maps<T>& maps);

template <typename T>
void add_gradients(const Backend& on, const Backward<T>& job);

}  // namespace geomops::correlation::lookup
