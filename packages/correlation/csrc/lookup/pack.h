// Packs a map and pools its levels, and undoes both for a gradient.
#pragma once

#include "../geometry.h"
#include "problem.h"

namespace geomops::correlation::lookup {

// Shares out a transposition. Two neighbouring items take kChannelMultiple channels of one cell, in alternate pieces of
// 16 bytes, and the next pair the next cell. A warp so moves whole sectors on both sides, with no shared memory.
struct Transposition {
  static constexpr int kRun = 64;  // cells that go through all their channels before the next ones start
  int images, images_per_item;
  int channels, padded_channels;
  Pyramid pyramid;

  struct Item {
    int image, cell, channel, half;
    int n, y, x, row;  // y is within the image, and row within the map
  };

  GEOMOPS_HD int cells() const { return pyramid.levels[0].height * pyramid.levels[0].width; }
  GEOMOPS_HD int runs() const { return ceil_div(cells(), kRun); }
  int64_t items() const { return int64_t{images} * runs() * (padded_channels / kChannelMultiple) * kRun * 2; }

  GEOMOPS_HD Item item(int64_t number) const {
    Item item;
    Digits<uint64_t> digits{uint64_t(number)};
    item.half = digits.take(2);
    item.cell = digits.take(kRun);
    item.channel = digits.take(padded_channels / kChannelMultiple) * kChannelMultiple;
    item.cell += digits.take(runs()) * kRun;
    item.image = int(digits.rest);
    item.n = item.image / images_per_item;
    item.y = item.cell / pyramid.levels[0].width;
    item.x = item.cell - item.y * pyramid.levels[0].width;
    item.row = item.image - item.n * images_per_item + item.y;
    return item;
  }
};

template <typename T>
struct PackMap {
  static constexpr int kPiece = 16 / sizeof(T), kPieces = kChannelMultiple / kPiece / 2;
  Transposition transposition;
  Image<const T> map;
  Features<T> packed;

  GEOMOPS_HD void operator()(int64_t number) const {
    const Transposition::Item item = transposition.item(number);
    if (item.cell >= round_up(transposition.cells(), kCellMultiple)) return;
    const int first = item.channel + item.half * kPiece;
    const int count = item.cell < transposition.cells() ? transposition.channels - first : 0;
    const T* source = &map(item.n, first, item.row, item.x);
    Vector<T, kPiece> pieces[kPieces];
    GEOMOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      GEOMOPS_UNROLL
      for (int k = 0; k < kPiece; ++k) {
        const int channel = 2 * piece * kPiece + k;
        pieces[piece][k] = channel < count ? source[channel * map.channel_stride] : T{};
      }
    }
    GEOMOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      vector_at<kPiece>(packed.at(item.image, item.cell, first + 2 * piece * kPiece)) = pieces[piece];
    }
  }
};

// An item is 16 bytes of one cell of the coarser level.
template <typename T>
struct PoolLevel {
  static constexpr int kPiece = 16 / sizeof(T);
  Features<T> packed;
  Level fine, coarse;
  int pieces;
  bool flat;

  GEOMOPS_HD void operator()(int64_t number) const {
    Digits<uint64_t> digits{uint64_t(number)};
    const int channel = digits.take(pieces) * kPiece, cell = digits.take(coarse.padded_cells()),
              image = int(digits.rest);
    const int y = cell / coarse.width, x = cell - y * coarse.width;
    Vector<T, kPiece> mean = {};
    if (y < coarse.height) {
      const auto read = [&](int dy, int dx) {
        return vector_at<kPiece>(packed.at(image, fine.cell(2 * y + dy, 2 * x + dx), channel));
      };
      // A flat level counts its one row twice.
      const Vector<T, kPiece> a = read(0, 0), b = read(0, 1), c = read(!flat, 0), d = read(!flat, 1);
      GEOMOPS_UNROLL
      for (int k = 0; k < kPiece; ++k) mean[k] = T(((widen(a[k]) + widen(b[k])) + (widen(c[k]) + widen(d[k]))) / 4);
    }
    vector_at<kPiece>(packed.at(image, coarse.start + cell, channel)) = mean;
  }
};

// A cell of the map takes its share of the gradient of each cell that it was pooled into.
template <typename T>
struct UnpackGradient {
  using W = Wide<T>;
  static constexpr int kPiece = 16 / sizeof(W), kPieces = kChannelMultiple / kPiece / 2;
  Transposition transposition;
  const W* grad;
  Image<T> map_grad;
  W share;  // of one pooling

  GEOMOPS_HD void operator()(int64_t number) const {
    const Transposition::Item item = transposition.item(number);
    if (item.cell >= transposition.cells()) return;
    const Pyramid& pyramid = transposition.pyramid;
    const int first = item.channel + item.half * kPiece;
    W sums[kPieces][kPiece] = {}, weight = 1;
    for (int l = 0; l < pyramid.count && pyramid.levels[l].has(item.y >> l, item.x >> l); ++l, weight *= share) {
      const int64_t cell = int64_t{item.image} * pyramid.cells + pyramid.levels[l].cell(item.y >> l, item.x >> l);
      GEOMOPS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto values = vector_at<kPiece>(grad + cell * transposition.padded_channels + first + 2 * piece * kPiece);
        GEOMOPS_UNROLL
        for (int k = 0; k < kPiece; ++k) sums[piece][k] += weight * values[k];
      }
    }
    T* target = &map_grad(item.n, first, item.row, item.x);
    GEOMOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      GEOMOPS_UNROLL
      for (int k = 0; k < kPiece; ++k) {
        const int channel = 2 * piece * kPiece + k;
        if (first + channel < transposition.channels) target[channel * map_grad.channel_stride] = T(sums[piece][k]);
      }
    }
  }
};

}  // namespace geomops::correlation::lookup
