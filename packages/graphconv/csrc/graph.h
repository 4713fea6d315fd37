// Sums over a graph's edges. Each edge gives one term, or two if undirected: a row that one vertex sends to another.
#pragma once

#include "geomops/core/tensor.h"
#include "geomops/group/segments.h"

namespace geomops::graphconv {

// Which column of an edge receives. _ops.py has the same numbers.
enum Direction { kToFirst = 0, kToSecond = 1, kToBoth = 2 };

// An edge list, read as terms. Every vertex number is checked as it is read.
struct Edges {
  Indices ends;
  int count, verts, direction;

  Edges(const Tensor& edges, int64_t verts, int direction)
      : ends(edges.indices("edges")),
        count(checked_count(edges.rows(), "edges")),
        verts(checked_count(verts, "vertices")),
        direction(direction) {
    require(edges.shape == Shape{count, 2}, "edges has shape ", edges.shape, ", expected [E, 2]");
    require(direction >= kToFirst && direction <= kToBoth, "direction is ", direction, ", expected 0, 1 or 2");
    checked_count(int64_t{count} * terms_per_edge(), "terms (edges, doubled if undirected)");
  }

  GEOMOPS_HD int terms_per_edge() const { return direction == kToBoth ? 2 : 1; }
  GEOMOPS_HD int terms() const { return count * terms_per_edge(); }
  GEOMOPS_HD int edge(int term) const { return direction == kToBoth ? term >> 1 : term; }
  GEOMOPS_HD int receiver(int term) const { return end(term, 0); }
  GEOMOPS_HD int sender(int term) const { return end(term, 1); }

 private:
  GEOMOPS_HD int end(int term, int flip) const {
    const int column = (direction == kToBoth ? term & 1 : direction) ^ flip;
    return static_cast<int>(checked_index(ends(edge(term), column), verts, "edges", edge(term)));
  }
};

// A term's slot is grouped by its receiver, or by that vertex's rank if there are any. Its row is the sender, or, for
// a weighted sum, the term's own number, which leads to both the sender and the weight.
struct TermSlots {
  Edges edges;
  bool weighted;
  const int* ranks = nullptr;

  GEOMOPS_HD Slot operator()(int64_t item) const {
    const int term = static_cast<int>(item), sender = edges.sender(term), receiver = edges.receiver(term);
    return {static_cast<uint32_t>(ranks ? ranks[receiver] : receiver), weighted ? term : sender};
  }
};

// A layout is one int32 tensor: the sorted slots, each group's start, and, if the vertices were clustered, the vertex
// of each group. Otherwise group v is vertex v.
struct Layout {
  Segments segments;
  int* vertices;

  Layout(const Tensor& layout, const Edges& edges) {
    const bool clustered = layout.rows() == length(edges, true);
    require_like(layout, "layout", Dtype::int32, {length(edges, clustered)});
    require(layout.strides[0] == 1, "layout is not contiguous");
    segments = {layout.as<Slot>(), layout.as<int>() + int64_t{2} * edges.terms(), edges.terms(), edges.verts};
    vertices = clustered ? layout.as<int>() + length(edges, false) : nullptr;
  }

  static int64_t length(const Edges& edges, bool clustered) {
    return int64_t{2} * edges.terms() + int64_t{edges.verts} * (clustered ? 2 : 1) + 1;
  }
};

// How far to cluster for a sum that sorts its own edges: only rows far too many for the cache repay it.
inline int cluster_hops(Device device, int64_t verts, int64_t row_bytes) {
  return device.is_cuda() && row_bytes >= 256 && verts * row_bytes > 200'000'000 ? 2 : 0;
}

template <typename Backend>
struct Sorting {
  // With `hops` above 0, vertices that are within about that many edges of each other get neighbouring groups.
  static Tensor sort_edges(const Backend& on, const Tensor& edges, int64_t verts, int direction, bool weighted,
                           int hops);
};

template <typename Backend>
struct Sums {
  // base + the sum of each vertex's terms, over their number if `mean`. No vertex has more than `longest`, if that is
  // given. Without a layout it sorts only if that pays. The reversed layout is not used: the op carries it for
  // backward.
  static Tensor neighbour_sum(const Backend& on, const Tensor& input, const Tensor& edges, const OptionalTensor& layout,
                              const OptionalTensor& reversed_layout, const OptionalTensor& weights,
                              const OptionalTensor& base, int direction, std::optional<int> longest, bool mean);
};

template <typename Backend>
struct Dots {
  // For each edge, the sum over its terms of receivers[receiver] . senders[sender]: a weight's gradient.
  static Tensor edge_dots(const Backend& on, const Tensor& receivers, const Tensor& senders, const Tensor& edges,
                          int direction);
};

}  // namespace geomops::graphconv
