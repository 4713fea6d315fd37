// The entry points that build, decode, search and convolve octrees.
//
// A batch's pyramids arrive as `starts`, the second row of each, item after item, and their `depth`.
#pragma once

#include <tuple>
#include <vector>

#include "geomops/core/tensor.h"

namespace geomops::spc {

using Integers = std::vector<int64_t>;

template <typename Backend>
struct Places {
  static Tensor points_to_morton(const Backend& on, const Tensor& points);
  static Tensor morton_to_points(const Backend& on, const Tensor& morton);
  // [2, nodes of the level]: each node's item, and its place in a flattened dense grid.
  static Tensor grid_places(const Backend& on, const Tensor& point_hierarchies, const Integers& starts, int depth,
                            int level);
};

template <typename Backend>
struct Building {
  static Tensor points_to_octree(const Backend& on, const Tensor& points, int level, bool sorted);
};

template <typename Backend>
struct Pooling {
  // Adds each row of `values`, of any real dtype, to row index[i] of a float64 result.
  static Tensor sum_rows(const Backend& on, const Tensor& values, const Tensor& index, int64_t groups);
};

template <typename Backend>
struct Decoding {
  // The pyramids, on the CPU, and exsum.
  static std::tuple<Tensor, Tensor> scan_octrees(const Backend& on, const Tensor& octrees, const Integers& lengths);
  static Tensor generate_points(const Backend& on, const Tensor& octrees, const Tensor& exsum, const Integers& starts,
                                int depth);
};

template <typename Backend>
struct Queries {
  static Tensor query(const Backend& on, const Tensor& octree, const Tensor& exsum, const Tensor& coords, int level,
                      bool with_parents);
};

template <typename Backend>
struct Corners {
  // The dual's hierarchy, and its pyramid on the CPU.
  static std::tuple<Tensor, Tensor> make_dual(const Backend& on, const Tensor& point_hierarchy, const Integers& starts);
  // The trinkets and the parents.
  static std::tuple<Tensor, Tensor> make_trinkets(const Backend& on, const Tensor& point_hierarchy,
                                                  const Tensor& point_hierarchy_dual, const Integers& starts,
                                                  const Integers& dual_starts);
};

// The three partial derivatives of one form: the sum over samples, corners and channels of
//   weight(coords) * feats[corner] * grad[sample].
// The weights are first differentiated along `axes`, a set of bits in which x is 4, so each op's own derivatives are
// among the three.
template <typename Backend>
struct Interpolation {
  // With respect to grad, which is the interpolation itself.
  static Tensor blend(const Backend& on, const Tensor& coords, const Tensor& pidx, const Tensor& point_hierarchy,
                      const Tensor& trinkets, const Tensor& feats, int level, int axes);
  // With respect to feats, which has `corners` rows.
  static Tensor spread(const Backend& on, const Tensor& coords, const Tensor& pidx, const Tensor& point_hierarchy,
                       const Tensor& trinkets, const Tensor& grad, int64_t corners, int level, int axes);
  // With respect to coords.
  static Tensor slopes(const Backend& on, const Tensor& coords, const Tensor& pidx, const Tensor& point_hierarchy,
                       const Tensor& trinkets, const Tensor& feats, const Tensor& grad, int level, int axes);
};

template <typename Backend>
struct Neighbours {
  // [taps, output nodes]: the input row under each tap, or -1. If `mirrored`, it checks that the kernel vectors are
  // their own negation in reverse order.
  static Tensor find_neighbours(const Backend& on, const Tensor& octrees, const Tensor& exsum,
                                const Tensor& point_hierarchies, const Tensor& kernel_vectors, const Integers& starts,
                                int depth, int input_level, int output_level, bool transposed, bool mirrored);
};

}  // namespace geomops::spc
