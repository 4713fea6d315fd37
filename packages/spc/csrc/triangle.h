// One triangle against the cells of an octree.
//
// float64 defines every answer. Consumer chips run it at 1/64 of float32's rate, so a float32 triangle is first tried
// in float32, with margins wider than its rounding errors, and float64 is asked only where that leaves doubt.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "box.h"

namespace geomops::spc {

template <typename Real>
struct Vector {
  Real at[3];

  GEOMOPS_HD Real operator[](int axis) const { return at[axis]; }
  GEOMOPS_HD Vector operator-(const Vector& b) const { return {at[0] - b[0], at[1] - b[1], at[2] - b[2]}; }
  GEOMOPS_HD Vector operator*(Real scale) const { return {at[0] * scale, at[1] * scale, at[2] * scale}; }
  GEOMOPS_HD Vector sizes() const { return {std::abs(at[0]), std::abs(at[1]), std::abs(at[2])}; }
};

template <typename Real>
GEOMOPS_HD Real dot(const Vector<Real>& a, const Vector<Real>& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

// With a `sign` of 1, the two terms of each component are added.
template <typename Real>
GEOMOPS_HD Vector<Real> cross(const Vector<Real>& a, const Vector<Real>& b, Real sign = -1) {
  return {a[1] * b[2] + sign * a[2] * b[1], a[2] * b[0] + sign * a[0] * b[2], a[0] * b[1] + sign * a[1] * b[0]};
}

// Of a triangle's first two vertices.
template <typename Real>
struct Barycentric {
  Real first, second;

  // The point a share `t` of the way along the edge that starts at vertex `edge`.
  GEOMOPS_HD static Barycentric on_edge(int edge, Real t) {
    return edge == 0 ? Barycentric{1 - t, t} : edge == 1 ? Barycentric{0, 1 - t} : Barycentric{t, 0};
  }
};

// The children of a cell that a triangle may meet, and those that it surely meets. In float64 they are the same.
struct Verdict {
  uint32_t possible = 0xff, sure = 0xff;

  GEOMOPS_HD bool is_certain() const { return possible == sure; }
  GEOMOPS_HD void keep(uint32_t children) { possible &= children, sure &= children; }

  // To meet the triangle, a child's centre must lie from `low` to `high` along an axis, give or take `doubt`. Children
  // come in opposite pairs: `ahead` have their centres at `offset`, and `behind` at minus that.
  template <typename Real>
  GEOMOPS_HD void test(Real low, Real high, Real doubt, Real offset, uint32_t ahead, uint32_t behind) {
    const auto inside = [&](Real from, Real to) {
      return ~(((offset < from) | (offset > to) ? ahead : 0) | ((-offset < from) | (-offset > to) ? behind : 0));
    };
    if constexpr (std::is_same_v<Real, double>) {
      keep(inside(low, high));
    } else {
      possible &= inside(low - doubt, high + doubt), sure &= inside(low + doubt, high - doubt);
    }
  }
};

template <typename Real>
struct Triangle {
  using Point = Vector<Real>;
  static constexpr bool kDecides = std::is_same_v<Real, double>;
  static constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon();
  Point vertex[3];

  // The children of a cell whose closed boxes the triangle meets, by the 13-axis separation test. A triangle of no
  // area needs no case of its own: an axis of length 0 separates nothing. One that is not finite meets none.
  //
  // The box's own three axes are compared exactly. In float64 the other ten allow for their rounding, so that touching
  // always counts, and allow a little more at each level, so that a cell which was let in has a child which is.
  GEOMOPS_HD Verdict children_met(const Box& box, int level) const {
    const Real half = box.half, quarter = half / 2, tolerance = kDecides ? 4 * (level + 2) * kEpsilon : 0;
    Verdict verdict;
    Point reach;  // of a child from its centre along each axis, with the allowance
    Point error;  // of a term of a projection, for each unit of the direction's length along that axis
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Real a = vertex[0][axis], b = vertex[1][axis], c = vertex[2][axis], middle = box.centre[axis];
      const Real low = lesser(lesser(a, b), c), high = greater(greater(a, b), c);
      if (kDecides && !std::isfinite(a + b + c)) return {0, 0};
      if (!kDecides && !(std::abs(a) + std::abs(b) + std::abs(c) < kLarge)) return {0xff, 0};
      if (high < middle - half || low > middle) verdict.keep(upper_children(axis));
      if (high < middle || low > middle + half) verdict.keep(~upper_children(axis));
      reach.at[axis] = quarter + tolerance * (greater(-low, high) + half);
      error.at[axis] = 8 * kEpsilon * (greater(middle - low, high - middle) + half);
    }

    const Point centre = centre_of(box), from[3] = {vertex[0] - centre, vertex[1] - centre, vertex[2] - centre};
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Point edge = vertex[(i + 1) % 3] - vertex[i], &on = from[i], &opposite = from[(i + 2) % 3];
      GEOMOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const int u = (axis + 1) % 3, v = (axis + 2) % 3;
        // So short a side could underflow in a product.
        if (!kDecides && edge[axis] != 0 && std::abs(edge[axis]) < 1 / kLarge) return {0xff, 0};
        const Real nu = -edge[v], nv = edge[u], a = nu * on[u] + nv * on[v], b = nu * opposite[u] + nv * opposite[v];
        const Real radius = std::abs(nu) * reach[u] + std::abs(nv) * reach[v];
        const Real low = lesser(a, b) - radius, high = greater(a, b) + radius;
        const Real doubt = std::abs(nu) * error[u] + std::abs(nv) * error[v];
        const uint32_t upper_u = upper_children(u), upper_v = upper_children(v);
        verdict.test(low, high, doubt, (nu + nv) * quarter, upper_u & upper_v, ~upper_u & ~upper_v);
        verdict.test(low, high, doubt, (nu - nv) * quarter, upper_u & ~upper_v, ~upper_u & upper_v);
      }
    }

    // A sliver's normal is inexact, but any direction is a fair axis so long as all three vertices are projected.
    const Point first = vertex[1] - vertex[0], second = vertex[2] - vertex[0];
    const Point normal = cross(first, second), step = normal * quarter;
    const Real a = dot(normal, from[0]), b = dot(normal, from[1]), c = dot(normal, from[2]);
    const Real radius = dot(normal.sizes(), reach), doubt = dot(cross(first.sizes(), second.sizes(), Real{1}), error);
    const Real low = lesser(lesser(a, b), c) - radius, high = greater(greater(a, b), c) + radius;
    GEOMOPS_UNROLL
    for (int j = 4; j < 8; ++j) {
      const Real offset = step[0] + (j & 2 ? step[1] : -step[1]) + (j & 1 ? step[2] : -step[2]);
      verdict.test(low, high, doubt, offset, 1 << j, 1 << (7 - j));
    }
    return verdict;
  }

  // Finds the triangle's point nearest to a box's centre. float32 gives up on a thin triangle, or a distant centre.
  GEOMOPS_HD bool find_nearest(const Box& box, Barycentric<Real>& nearest) const {
    const Point point = centre_of(box), u = vertex[0] - vertex[2], v = vertex[1] - vertex[2], p = point - vertex[2];
    const Point normal = cross(u, v);
    const Real area = dot(normal, normal), first = dot(p, cross(v, normal)), second = dot(p, cross(normal, u));
    if constexpr (!kDecides) {
      const Real longest = greater(greater(dot(u, u), dot(v, v)), dot(u - v, u - v));
      const bool is_moderate = longest < kLarge && longest > 1 / kLarge;
      if (!(is_moderate && 16 * area > longest * longest && dot(p, p) < 4 * longest)) return false;
    }
    // Below this width, its edges say more about a sliver than its normal does.
    const bool has_area = area > kEpsilon * dot(u, u) * dot(v, v);
    if (has_area && first >= 0 && second >= 0 && first + second <= area) {
      nearest = {first / area, second / area};
      return true;
    }

    Real along[3], distances[3];
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Point edge = vertex[(i + 1) % 3] - vertex[i], offset = point - vertex[i];
      const Real projection = dot(offset, edge), length = dot(edge, edge);
      along[i] = projection > 0 ? (projection < length ? projection / length : 1) : 0;
      const Point gap = offset - edge * along[i];
      distances[i] = dot(gap, gap);
    }
    // Near a vertex, two edges' distances differ by less than float32 can tell. So it goes by the side that the point
    // is on: beside an edge, or beyond the ends of the two that meet at a vertex.
    const bool is_outside[3] = {first + second > area, first < 0, second < 0};
    Real least = HUGE_VAL;
    nearest = {1, 0};
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const bool faces = along[i] == 0 ? along[(i + 2) % 3] == 1 : along[i] < 1 && is_outside[i];
      if (distances[i] < least && (kDecides || faces)) {
        least = distances[i], nearest = Barycentric<Real>::on_edge(i, along[i]);
      }
    }
    return kDecides || std::isfinite(least);
  }

 private:
  static constexpr Real kLarge = 0x1p30;  // its cube, and that of its inverse, are well within float32

  GEOMOPS_HD static Point centre_of(const Box& box) { return {box.centre[0], box.centre[1], box.centre[2]}; }
};

}  // namespace geomops::spc
