// One ray against the cells of an octree.
//
// What counts as a hit is decided by the slab test in float64. That is too slow to steer by, so the walk uses the
// ray's own precision, with margins wider than its rounding errors, and asks float64 only about the cells that it
// cannot tell. A margin can only add nodes to the walk, and so never changes a result.
//
// Along an axis on which a ray does not move, a wall is reached at an infinite time, or at NaN if the ray lies in it.
// lesser(), greater() and comparisons pass over NaN, which is just what a closed box needs.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "box.h"

namespace geomops::spc {

// When a ray is inside a box.
template <typename Real>
struct Span {
  Real entry, exit;
};

// (wall - from) / step, as float64 would give it and float32 round it, but in float32 alone, which consumer chips run
// up to 64 times as fast. The errors of the subtraction and the division are found exactly, and correct the quotient.
// Clears `certain` if the result is too close to a tie, or a term could underflow.
GEOMOPS_HD float rounded_time(float wall, float from, float step, bool& certain) {
  const float gap = wall - from, time = gap / step;
  if (gap == 0 || step == 0) return time;
  const float from_part = wall - gap, gap_error = (wall - (gap + from_part)) + (from_part - from);
  const float correction = (std::fma(-time, step, gap) + gap_error) / step, doubt = correction * 0x1p-20f;
  const auto is_moderate = [](float value) { return std::abs(value) > 0x1p-40f && std::abs(value) < 0x1p40f; };
  certain &= is_moderate(gap) && is_moderate(step) && time + (correction - doubt) == time + (correction + doubt);
  return time + correction;
}

template <typename Real>
struct Rays {
  Matrix<const Real> origin, direction;

  GEOMOPS_HD Span<double> exact_span(int ray, const Box& box) const {
    Span<double> span{-HUGE_VAL, HUGE_VAL};
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const double from = origin(ray, axis), step = direction(ray, axis), ahead = std::copysign(double{box.half}, step);
      span.entry = greater(span.entry, (box.centre[axis] - ahead - from) / step);
      span.exit = lesser(span.exit, (box.centre[axis] + ahead - from) / step);
    }
    return span;
  }

  // exact_span(), rounded to the ray's precision. Rounding keeps the order of the times, so each can be rounded first.
  GEOMOPS_HD Span<Real> rounded_span(int ray, const Box& box) const {
    if constexpr (std::is_same_v<Real, float>) {
      Span<float> span{-HUGE_VALF, HUGE_VALF};
      bool certain = true;
      GEOMOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const float from = origin(ray, axis), step = direction(ray, axis), ahead = std::copysign(box.half, step);
        span.entry = greater(span.entry, rounded_time(box.centre[axis] - ahead, from, step, certain));
        span.exit = lesser(span.exit, rounded_time(box.centre[axis] + ahead, from, step, certain));
      }
      if (certain) return span;
    }
    const Span<double> span = exact_span(ray, box);
    return {Real(span.entry), Real(span.exit)};
  }
};

// A ray, made ready for many boxes. Its times are scaled so that its fastest axis has speed 1, which keeps them clear
// of overflow and underflow whatever the length of its direction.
template <typename Real>
class Ray {
 public:
  GEOMOPS_HD Ray(const Rays<Real>& rays, int ray) {
    Real step[3], speed = 0;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      from_[axis] = rays.origin(ray, axis), step[axis] = rays.direction(ray, axis);
      is_proper_ = is_proper_ && std::isfinite(from_[axis]) && std::isfinite(step[axis]);
      speed = greater(speed, std::abs(step[axis]));
    }
    is_proper_ = is_proper_ && speed > 0;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      pace_[axis] = speed / step[axis];
      if (step[axis] != 0 && std::isinf(pace_[axis])) pace_[axis] = std::copysign(kHuge, step[axis]);
      sign_[axis] = pace_[axis] < 0 ? -1.f : 1.f;
      far_[axis] = pace_[axis] < 0 ? ~upper_children(axis) : upper_children(axis);
    }
  }

  // Whether it is finite, and moves.
  GEOMOPS_HD bool is_proper() const { return is_proper_; }

  // From time 0 on.
  GEOMOPS_HD Span<Real> span(const Box& box) const {
    Span<Real> span{0, kHuge};
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      span.entry = greater(span.entry, time_at(box.centre[axis] - sign_[axis] * box.half, axis));
      span.exit = lesser(span.exit, time_at(box.centre[axis] + sign_[axis] * box.half, axis));
    }
    return span;
  }

  GEOMOPS_HD static bool surely_enters(Span<Real> span) { return span.entry > kTiny && padded(span.entry) < span.exit; }
  GEOMOPS_HD static bool surely_misses(Span<Real> span) { return span.entry > padded(span.exit); }

  // The children that the ray may meet. Each comparison of two times rules out a half or a quarter of them.
  GEOMOPS_HD uint32_t children_met(const Box& box, Span<Real> span) const {
    Real middle[3];
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) middle[axis] = time_at(box.centre[axis], axis);
    uint32_t missed = 0;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      missed |= span.entry > padded(middle[axis]) ? ~far_[axis] : 0;
      missed |= middle[axis] > padded(span.exit) ? far_[axis] : 0;
      GEOMOPS_UNROLL
      for (int other = 0; other < 3; ++other) {
        if (other != axis) missed |= middle[axis] > padded(middle[other]) ? far_[axis] & ~far_[other] : 0;
      }
    }
    return ~missed;
  }

  // The child on the origin's side of a centre.
  GEOMOPS_HD int nearest_child(const Box& box) const {
    return (from_[0] > box.centre[0]) << 2 | (from_[1] > box.centre[1]) << 1 | (from_[2] > box.centre[2]);
  }

 private:
  static constexpr Real kTiny = std::numeric_limits<Real>::min(), kHuge = std::numeric_limits<Real>::max();

  // A time is three roundings from its true value. Padding moves a negative one the wrong way, but those only rule
  // out children that lie behind the origin.
  GEOMOPS_HD static Real padded(Real time) { return time * (1 + 8 * std::numeric_limits<Real>::epsilon()) + kTiny; }
  GEOMOPS_HD Real time_at(float wall, int axis) const { return (wall - from_[axis]) * pace_[axis]; }

  Real from_[3], pace_[3];
  float sign_[3];
  uint32_t far_[3];  // the children that come second along each axis
  bool is_proper_ = true;
};

}  // namespace geomops::spc
