// A patch whose shifts are d apart pairs only pixels that are a multiple of d apart. So the image falls into
// interleaved grids, each an undilated problem on a strided view, and a block works on one of them.
#pragma once

#include <initializer_list>

#include "geometry.h"
#include "transfer.cuh"

namespace geomops::correlation {

// Divides numbers below 2^31 by multiplying. A short block would otherwise spend a tenth of its time dividing.
struct Divisor {
  int value, shift;
  uint32_t multiplier;

  Divisor(int value)
      : value(value), shift(bit_width(value - 1)), multiplier(ceil_div(uint64_t{1} << (31 + shift), value)) {}

  __device__ int divide(unsigned number) const { return __umulhi(2 * number, multiplier) >> shift; }
  // Removes and returns the lowest digit of a mixed-radix number.
  __device__ int take(int& number) const {
    const int whole = number;
    number = divide(whole);
    return whole - number * value;
  }
};

// A block's place along one axis: its grid, that grid's size, and the block's first position in it.
struct Place {
  int phase, size, first;

  // The positions that exist, counted from `origin`.
  __device__ Range from(int origin) const { return {-origin, size - origin}; }
};

// The grids along one axis. Within one, shifts are `step` apart.
struct Grids {
  int size, tile;
  Divisor period, phases, tiles;

  Grids(const Axis& axis, int step, int tile)
      : size(axis.size),
        tile(tile),
        period(axis.spacing / step),
        phases(std::min(period.value, size)),
        tiles(ceil_div(ceil_div(size, period.value), tile)) {}

  int64_t blocks() const { return int64_t{phases.value} * tiles.value; }

  __device__ Place take(int& block) const {
    const int phase = phases.take(block), index = tiles.take(block);
    return {phase, period.divide(size - phase + period.value - 1), index * tile};
  }
};

// The horizontal shifts that one pass over a tile covers: kShifts of them, kStep apart. A wider patch takes several
// chunks. Each starts at a multiple of 4 columns, which keeps loads aligned, and so repeats its neighbour's last shift.
template <int kChunkShifts, int kChunkStep>
struct Chunk {
  static constexpr int kShifts = kChunkShifts, kStep = kChunkStep, kReach = (kShifts - 1) * kStep, kAlignment = 4;
  static_assert(kReach % kAlignment == 0);

  // How far left of a pixel the first chunk starts.
  GEOMOPS_HD static int lead(int before) { return (before * kStep + kAlignment - 1) & -kAlignment; }
  GEOMOPS_HD static int count(int patch, int before) {
    return std::max(1, ceil_div(lead(before) + (patch - 1 - before) * kStep, kReach));
  }

  // A tile of partners starts up to kMostSkew columns early, on a sector: 16-byte copies that are out of step with
  // sectors fetch each of them twice. 16-bit tiles cannot, since ldmatrix needs aligned rows, and copy 8 bytes.
  template <typename T>
  static constexpr int kMostSkew = sizeof(T) == 4 ? kAlignment : 0;
  template <typename T, int kColumns>
  static constexpr int kPartners = round_up(kMostSkew<T> + kColumns + kReach, 8);

  int offset;   // of its first shift, in columns
  int first;    // the patch index of its first shift
  Range owned;  // the shifts that are in the patch and in no earlier chunk

  __device__ Chunk(int index, int patch, int before)
      : offset(index * kReach - lead(before)),
        first(before + offset / kStep),
        owned{index == 0 ? -first : 1, patch - first} {}

  template <typename T>
  __device__ int skew() const {
    return offset & kMostSkew<T>;
  }
};

// A tensor as the grids see it. Planes are channels, or horizontal shifts.
template <typename T>
struct GridView : Layout {
  T* data;
  int64_t batch_stride, y_stride, x_stride;

  GridView() = default;

  GridView(const Image<T>& image, int channels, const Grids& ys, const Grids& xs)
      : GridView(image.data, image.batch_stride, image.channel_stride, image.y_stride, image.x_stride, 0, ys, xs) {
    const bool whole_words = alignment({batch_stride, y_stride, x_stride, channels}) >= kFourBytes;
    if (column_stride != 1 && plane_stride == 1 && whole_words) access = kAlongChannels;
  }

  GridView(const Volume<T>& v, const Grids& ys, const Grids& xs)
      : GridView(v.data, v.batch_stride, v.j_stride, v.y_stride, v.x_stride, v.i_stride, ys, xs) {}

  // An element of image n in a block's grid. It need not exist.
  __device__ T* at(int n, const Place& y, const Place& x, int plane, int row, int column) const {
    return data + n * batch_stride + y.phase * y_stride + x.phase * x_stride + plane * plane_stride + row * row_stride +
           column * column_stride;
  }

 private:
  GridView(T* data, int64_t batch_stride, int64_t plane_stride, int64_t y_stride, int64_t x_stride, int64_t i_stride,
           const Grids& ys, const Grids& xs)
      : Layout{plane_stride, y_stride * ys.period.value, x_stride * xs.period.value, Access(sizeof(T))},
        data(data),
        batch_stride(batch_stride),
        y_stride(y_stride),
        x_stride(x_stride) {
    if (column_stride == 1) access = alignment({batch_stride, plane_stride, y_stride, i_stride, xs.size});
  }

  Access alignment(std::initializer_list<int64_t> lengths) const {
    uintptr_t bits = reinterpret_cast<uintptr_t>(data) | kSixteenBytes;
    for (const int64_t length : lengths) bits |= length * sizeof(T);
    return Access(bits & -bits);
  }
};

}  // namespace geomops::correlation
