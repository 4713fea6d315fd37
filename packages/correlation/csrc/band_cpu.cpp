// Banded products on the CPU. A task takes a run of rows of one image. It copies the rows that it needs into
// zero-padded lines of the wide type, so that a horizontal shift is one unaligned vector load whatever the
// inputs' strides, and keeps a strip of sums in registers.
#include <cmath>
#include <vector>

#include "band.h"
#include "geomops/core/threads.h"

namespace geomops::correlation {
namespace {

constexpr int kVectorBytes = 32;

// Lines of `width` values, with at least a vector of zeros on either side.
template <typename W>
class Lines {
 public:
  static constexpr int kLanes = kVectorBytes / sizeof(W);
  typedef W Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(W))));

  Lines(int64_t count, int width)
      : width_(width), pitch_(round_up(width, kLanes) + kLanes), values_(count * pitch_ + kLanes) {}

  W* operator[](int64_t line) { return values_.data() + kLanes + line * pitch_; }
  int64_t pitch() const { return pitch_; }
  // Where to load the vector that starts at column `x`, which may be far outside.
  int clamp(int x) const { return std::clamp(x, -kLanes, width_); }
  static const Vector& vector(const W* first) { return *reinterpret_cast<const Vector*>(first); }
  static Vector& vector(W* first) { return *reinterpret_cast<Vector*>(first); }

 private:
  int width_;
  int64_t pitch_;
  std::vector<W> values_;
};

template <typename From, typename To>
void convert(const From* source, int64_t stride, int count, To* target) {
  if (stride == 1) {
    for (int x = 0; x < count; ++x) target[x] = To(source[x]);
  } else {
    for (int x = 0; x < count; ++x) target[x] = To(source[x * stride]);
  }
}

// The last few rows asked of one image, a line a channel. Rows a whole patch apart share a slot.
template <typename T>
class RowCache {
 public:
  RowCache(const Geometry& geometry, const Image<const T>& image, int n, int slots, int lines_per_row)
      : geometry_(geometry),
        image_(image),
        n_(n),
        lines_per_row_(lines_per_row),
        held_(std::min(slots, ceil_div(geometry.y.size, geometry.y.spacing)), -1),
        lines_(held_.size() * lines_per_row, geometry.x.size) {}

  const Wide<T>* row(int y) {
    const int64_t slot = y / geometry_.y.spacing % held_.size(), first = slot * lines_per_row_;
    if (held_[slot] != y) {
      for (int c = 0; c < geometry_.channels; ++c) {
        convert(&image_(n_, c, y, 0), image_.x_stride, geometry_.x.size, lines_[first + c]);
      }
      held_[slot] = y;
    }
    return lines_[first];
  }

 private:
  const Geometry& geometry_;
  Image<const T> image_;
  int n_, lines_per_row_;
  std::vector<int> held_;
  Lines<Wide<T>> lines_;
};

// Rows first, first + step, ... below `end` of image n. They are one patch spacing apart, so they share partners.
struct Run {
  int n, first, step, end;
};

template <typename Body>
void for_runs(const Cpu& on, const Geometry& g, const Body& body) {
  const int phases = std::min(g.y.spacing, g.y.size), rows = ceil_div(g.y.size, g.y.spacing);
  const int64_t grids = int64_t{g.batch} * phases, row_cost = g.volume_elements() / g.batch / g.y.size * g.channels;
  const int length = std::min<int64_t>(rows, Ranges(on, grids * rows, row_cost / 16).length);
  const int runs = ceil_div(rows, length);
  run_tasks(on, grids * runs, [&](int64_t task) {
    Digits<int64_t> digits{task};
    const int run = digits.take(runs), first = digits.take(phases) + run * length * g.y.spacing;
    body(Run{int(digits.rest), first, g.y.spacing, std::min(g.y.size, first + length * g.y.spacing)});
  });
}

// costs[k] = the sum over channels of first * second shifted by shift j + k, for kShifts shifts.
template <int kShifts, typename W>
void multiply_rows(const Geometry& g, const W* first, const W* second, int j, Lines<W>& costs) {
  for (int x = 0; x < g.x.size; x += costs.kLanes) {
    typename Lines<W>::Vector sums[kShifts] = {};
    int shifted[kShifts];
    for (int k = 0; k < kShifts; ++k) shifted[k] = costs.clamp(x + g.x.shift(std::min(j + k, g.x.patch - 1)));
    for (int64_t line = 0, end = g.channels * costs.pitch(); line < end; line += costs.pitch()) {
#pragma GCC unroll 16
      for (int k = 0; k < kShifts; ++k)
        sums[k] += costs.vector(first + line + x) * costs.vector(second + line + shifted[k]);
    }
    for (int k = 0; k < kShifts; ++k) costs.vector(costs[k] + x) = sums[k];
  }
}

template <typename T, typename V>
void forward_run(const Product<T, V>& product, const Run& run) {
  constexpr int kMany = 9, kFew = 3;
  const Geometry& g = product.geometry;
  const int width = g.x.size;
  RowCache<T> firsts(g, product.input1, run.n, 1, g.channels), seconds(g, product.input2, run.n, g.y.patch, g.channels);
  Lines<Wide<T>> costs(kMany, width);
  for (int y = run.first; y < run.end; y += run.step) {
    for (int i = 0; i < g.y.patch; ++i) {
      const int other_y = y + g.y.shift(i);
      for (int j = 0; j < g.x.patch; j += kMany) {
        const int shifts = std::min(kMany, g.x.patch - j);
        if (g.y.has(other_y)) {
          const Wide<T>*first = firsts.row(y), *second = seconds.row(other_y);
          shifts > kFew ? multiply_rows<kMany>(g, first, second, j, costs)
                        : multiply_rows<kFew>(g, first, second, j, costs);
        }
        for (int k = 0; k < shifts; ++k) {
          // Outside [begin, end) the partner is not in the image, and zero times infinity would be NaN.
          const int dx = g.x.shift(j + k), begin = std::clamp(-dx, 0, width);
          const int end = g.y.has(other_y) ? std::clamp(width - dx, 0, width) : begin;
          V* target = &product.volume(run.n, i, j + k, y, 0);
          std::fill(target, target + begin, V{});
          convert(costs[k] + begin, 1, end - begin, target + begin);
          std::fill(target + end, target + width, V{});
        }
      }
    }
  }
}

// Line j of `lines` becomes the weights that row y gives its partners in row `other_y` at shift (i, j).
template <typename T, typename V>
void copy_weights(const PlainGradient<T>& plain, const Volume<const V>& weights, int n, int i, int y, int other_y,
                  Lines<Wide<T>>& lines) {
  const Axis& xs = plain.geometry.x;
  for (int j = 0; j < xs.patch; ++j) {
    const int dx = plain.mirrored ? -xs.shift(j) : xs.shift(j);
    const int begin = std::clamp(-dx, 0, xs.size), end = std::clamp(xs.size - dx, 0, xs.size);
    if (begin == end) continue;
    const V* source = plain.mirrored ? &weights(n, i, j, other_y, begin + dx) : &weights(n, i, j, y, begin);
    convert(source, weights.x_stride, end - begin, lines[j] + begin);
  }
}

constexpr int kStripChannels = 8;

// sums[c] += the sum over j of weights[j] * other[c] shifted by sign * shift j.
template <typename W>
void add_weighted_row(const Geometry& g, int sign, Lines<W>& weights, const W* other, Lines<W>& sums) {
  const int64_t pitch = sums.pitch();
  const Axis xs = g.x;
  for (int c = 0; c < g.channels; c += kStripChannels) {
    for (int x = 0; x < xs.size; x += sums.kLanes) {
      typename Lines<W>::Vector strip[kStripChannels];
      W* target = sums[c] + x;
      for (int k = 0; k < kStripChannels; ++k) strip[k] = sums.vector(target + k * pitch);
      for (int j = 0; j < xs.patch; ++j) {
        const W* shifted = other + c * pitch + sums.clamp(x + sign * xs.shift(j));
#pragma GCC unroll 16
        for (int k = 0; k < kStripChannels; ++k)
          strip[k] += sums.vector(weights[j] + x) * sums.vector(shifted + k * pitch);
      }
      for (int k = 0; k < kStripChannels; ++k) sums.vector(target + k * pitch) = strip[k];
    }
  }
}

template <typename T, typename V>
void backward_run(const PlainGradient<T>& plain, const Volume<const V>& volume, const Run& run) {
  using W = Wide<T>;
  const Geometry& g = plain.geometry;
  const int width = g.x.size, lines = round_up(g.channels, kStripChannels), sign = plain.mirrored ? -1 : 1;
  RowCache<T> others(g, plain.other, run.n, g.y.patch, lines);
  Lines<W> weights(g.x.patch, width), sums(lines, width);
  for (int y = run.first; y < run.end; y += run.step) {
    std::fill(sums[0], sums[lines], W{});
    for (int i = 0; i < g.y.patch; ++i) {
      const int other_y = y + sign * g.y.shift(i);
      if (!g.y.has(other_y)) continue;
      copy_weights(plain, volume, run.n, i, y, other_y, weights);
      add_weighted_row(g, sign, weights, others.row(other_y), sums);
    }
    for (int c = 0; c < g.channels; ++c) {
      const W* line = sums[c];
      T* target = &plain.result(run.n, c, y, 0);
      convert(line, 1, width, target);
      int doubtful = 0;
      for (int x = 0; x < width; ++x) doubtful |= !std::isfinite(line[x]);
      for (int x = 0; doubtful && x < width; ++x) {
        if (!std::isfinite(line[x])) target[x] = plain.at(run.n, c, y, x);
      }
    }
  }
}

}  // namespace

template <typename T, typename V>
void multiply_bands(const Cpu& on, const Product<T, V>& product) {
  for_runs(on, product.geometry, [&](const Run& run) { forward_run(product, run); });
}

template <typename T, typename V>
void multiply_bands(const Cpu& on, const ProductGradients<T, V>& product) {
  for (int k = 0; k < product.gradients.count; ++k) {
    const PlainGradient<T>& plain = product.gradients.of[k];
    for_runs(on, plain.geometry, [&](const Run& run) { backward_run(plain, product.weights, run); });
  }
}

GEOMOPS_INSTANTIATE_BANDS(Cpu, Product);
GEOMOPS_INSTANTIATE_BANDS(Cpu, ProductGradients);
template void multiply_bands(const Cpu&, const Product<double, double>&);
template void multiply_bands(const Cpu&, const ProductGradients<double, double>&);

}  // namespace geomops::correlation
