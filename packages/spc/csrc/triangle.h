// One triangle against the cells of an octree, in float64.
#pragma once

#include <cmath>
#include <limits>

#include "box.h"

namespace geomops::spc {

struct Vector {
  double at[3];

  GEOMOPS_HD double operator[](int axis) const { return at[axis]; }
  GEOMOPS_HD Vector operator-(const Vector& b) const { return {at[0] - b[0], at[1] - b[1], at[2] - b[2]}; }
  GEOMOPS_HD Vector operator*(double scale) const { return {at[0] * scale, at[1] * scale, at[2] * scale}; }
};

GEOMOPS_HD double dot(const Vector& a, const Vector& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

GEOMOPS_HD Vector cross(const Vector& a, const Vector& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

GEOMOPS_HD Vector centre_of(const Box& box) { return {box.centre[0], box.centre[1], box.centre[2]}; }

// Of a triangle's first two vertices.
struct Barycentric {
  double first, second;
};

struct Triangle {
  Vector vertex[3];

  // The children of a cell whose closed boxes the triangle meets, by the 13-axis separation test. A triangle of no
  // area needs no case of its own: an axis of length 0 separates nothing. One that is not finite meets none.
  //
  // The box's own three axes are compared exactly. The other ten allow for their rounding, so that touching always
  // counts, and allow a little more at each level, so that a cell which was let in has a child which is.
  GEOMOPS_HD uint32_t children_met(Cell cell, int level) const {
    const Box box(cell, level);
    const double quarter = box.half / 2, tolerance = 4 * (level + 2) * std::numeric_limits<double>::epsilon();
    uint32_t met = 0xff;
    Vector reach;  // of a child from its centre along each axis, with the allowance
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const double a = vertex[0][axis], b = vertex[1][axis], c = vertex[2][axis], middle = box.centre[axis];
      const double low = lesser(lesser(a, b), c), high = greater(greater(a, b), c);
      if (!std::isfinite(a + b + c)) return 0;
      if (high < middle - box.half || low > middle) met &= upper_children(axis);
      if (high < middle || low > middle + box.half) met &= ~upper_children(axis);
      reach.at[axis] = quarter + tolerance * (greater(-low, high) + box.half);
    }

    const Vector centre = centre_of(box), from[3] = {vertex[0] - centre, vertex[1] - centre, vertex[2] - centre};
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Vector edge = vertex[(i + 1) % 3] - vertex[i], &on = from[i], &opposite = from[(i + 2) % 3];
      GEOMOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const int u = (axis + 1) % 3, v = (axis + 2) % 3;
        const double nu = -edge[v], nv = edge[u], a = nu * on[u] + nv * on[v], b = nu * opposite[u] + nv * opposite[v];
        const double radius = std::abs(nu) * reach[u] + std::abs(nv) * reach[v];
        const Interval allowed{lesser(a, b) - radius, greater(a, b) + radius};
        const uint32_t upper_u = upper_children(u), upper_v = upper_children(v);
        met &= ~(allowed.rules_out((nu + nv) * quarter, upper_u & upper_v, ~upper_u & ~upper_v) |
                 allowed.rules_out((nu - nv) * quarter, upper_u & ~upper_v, ~upper_u & upper_v));
      }
    }

    // A sliver's normal is inexact, but any direction is a fair axis so long as all three vertices are projected.
    const Vector normal = cross(vertex[1] - vertex[0], vertex[2] - vertex[0]), step = normal * quarter;
    const double a = dot(normal, from[0]), b = dot(normal, from[1]), c = dot(normal, from[2]);
    const double radius = dot({std::abs(normal[0]), std::abs(normal[1]), std::abs(normal[2])}, reach);
    const Interval allowed{lesser(lesser(a, b), c) - radius, greater(greater(a, b), c) + radius};
    GEOMOPS_UNROLL
    for (int j = 4; j < 8; ++j) {
      const double offset = step[0] + (j & 2 ? step[1] : -step[1]) + (j & 1 ? step[2] : -step[2]);
      met &= ~allowed.rules_out(offset, 1 << j, 1 << (7 - j));
    }
    return met;
  }

  // The triangle's point nearest to `point`.
  GEOMOPS_HD Barycentric nearest(const Vector& point) const {
    const Vector u = vertex[0] - vertex[2], v = vertex[1] - vertex[2], p = point - vertex[2], normal = cross(u, v);
    const double area = dot(normal, normal), first = dot(p, cross(v, normal)), second = dot(p, cross(normal, u));
    // Below this width, its edges say more about a sliver than its normal does.
    const bool has_area = area > std::numeric_limits<double>::epsilon() * dot(u, u) * dot(v, v);
    if (has_area && first >= 0 && second >= 0 && first + second <= area) return {first / area, second / area};

    Barycentric best{1, 0};
    double least = HUGE_VAL;
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Vector edge = vertex[(i + 1) % 3] - vertex[i], offset = point - vertex[i];
      const double along = dot(offset, edge), length = dot(edge, edge);
      const double t = along > 0 ? (along < length ? along / length : 1) : 0;
      const Vector gap = offset - edge * t;
      if (dot(gap, gap) < least) {
        least = dot(gap, gap);
        best = i == 0 ? Barycentric{1 - t, t} : i == 1 ? Barycentric{0, 1 - t} : Barycentric{t, 0};
      }
    }
    return best;
  }

 private:
  // Where along an axis, from its parent's centre, a child's centre must lie for the child to meet the triangle.
  struct Interval {
    double low, high;

    // Children come in opposite pairs: `ahead` have their centres at `offset`, and `behind` at minus that.
    GEOMOPS_HD uint32_t rules_out(double offset, uint32_t ahead, uint32_t behind) const {
      return ((offset < low) | (offset > high) ? ahead : 0) | ((-offset < low) | (-offset > high) ? behind : 0);
    }
  };
};

}  // namespace geomops::spc
