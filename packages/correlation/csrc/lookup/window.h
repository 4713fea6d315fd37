// From a position to its taps, and from taps to outputs.
#pragma once

#include <cmath>

#include "problem.h"

namespace geomops::correlation::lookup {

// Further out than any level reaches, yet safe to add to.
constexpr int kFar = 2 * kMaxSide;

// 2 to the power of minus `level`.
GEOMOPS_HD float level_scale(int level) { return bit_cast<float>((127 - level) << 23); }

// A patch's first tap, and the fractions that all its outputs share.
template <typename W>
struct Window {
  int x = -kFar, y = -kFar;
  W x_fraction = 0, y_fraction = 0;
};

// A position that is not finite lands far outside, with NaN for its fraction.
template <typename Real, typename W>
GEOMOPS_HD void split_position(Real position, int level, int offset, int& whole, W& fraction) {
  const Real scaled = position * Real(level_scale(level)), below = std::floor(scaled);
  whole = int(below > -kFar ? (below < kFar ? below : kFar) : -kFar) + offset;
  fraction = W(scaled - below);
}

template <typename W, typename Stored>
GEOMOPS_HD Window<W> window_of(Stored x, Stored y, const Patch& patch) {
  using Real = decltype(Stored{} + W{});
  Window<W> window;
  split_position<Real>(x, patch.level, patch.dx, window.x, window.x_fraction);
  split_position<Real>(y, patch.level, patch.dy, window.y, window.y_fraction);
  return window;
}

// Returns use(x, y), for a pixel's position in the type that it has.
template <typename Use>
GEOMOPS_HD auto with_position(const Problem& problem, const Positions& positions, Place place, const Use& use) {
  const int64_t at = int64_t{place.n} * positions.axes * problem.plane + place.index;
  const auto read = [&](const auto* first) { return use(first[at], problem.flat ? 0 : first[at + problem.plane]); };
  return positions.is_double ? read(static_cast<const double*>(positions.data))
                             : read(static_cast<const float*>(positions.data));
}

template <typename W>
GEOMOPS_HD Window<W> window_at(const Problem& problem, const Positions& positions, Place place, const Patch& patch) {
  return with_position(problem, positions, place, [&](auto x, auto y) { return window_of<W>(x, y, patch); });
}

// Cells from (left, top) up to but not including (right, bottom).
struct Box {
  int left, top, right, bottom;

  GEOMOPS_HD int width() const { return right - left; }
  GEOMOPS_HD int height() const { return bottom - top; }
  GEOMOPS_HD bool is_empty() const { return right <= left || bottom <= top; }
  GEOMOPS_HD Box operator&(const Box& other) const {
    return {left > other.left ? left : other.left, top > other.top ? top : other.top,
            right < other.right ? right : other.right, bottom < other.bottom ? bottom : other.bottom};
  }
};

GEOMOPS_HD Box level_box(const Level& level) { return {0, 0, level.width, level.height}; }

// The taps that are inside the level.
template <typename W>
GEOMOPS_HD Box taps_of(const Window<W>& window, const Patch& patch, const Level& level) {
  return Box{window.x, window.y, window.x + patch.columns + 1, window.y + patch.rows + 1} & level_box(level);
}

// The weights of two neighbouring taps.
template <typename W>
struct Mix {
  W near, far;

  GEOMOPS_HD W operator()(W near_tap, W far_tap) const { return near * near_tap + far * far_tap; }
};

template <typename W>
GEOMOPS_HD Mix<W> mix_of(W fraction, bool is_slope, int level) {
  if (!is_slope) return {1 - fraction, fraction};
  const W step = W(level_scale(level)) + (fraction - fraction);  // NaN stays NaN
  return {-step, step};
}

// Writes column i of a patch's outputs, from its kTaps x kTaps taps.
template <typename T, typename W>
GEOMOPS_HD void blend_column(const Forward<T>& job, const Patch& patch, Place place, const Window<W>& window,
                             const W* taps, int i) {
  const Problem& problem = job.problem;
  const Mix<W> across = mix_of(window.x_fraction, job.slope == 1, patch.level);
  const Mix<W> down = mix_of(window.y_fraction, job.slope == 2, patch.level);
  T* output = job.result + problem.offset(place, patch.channel + i * problem.window_rows());
  W above = across(taps[i], taps[i + 1]);
  GEOMOPS_UNROLL
  for (int j = 1; j <= kSpan; ++j) {
    if (j > patch.rows) break;
    const W below = across(taps[j * kTaps + i], taps[j * kTaps + i + 1]);
    *output = T(down(above, below));
    output += problem.plane;
    above = below;
  }
}

}  // namespace geomops::correlation::lookup
