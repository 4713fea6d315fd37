// Sorting terms by receiver, after clustering the vertices if asked to.
//
// A row is read once for each neighbour, and comes from the cache only if those are summed at about the same time.
// Vertex numbers need not see to that: a subdivided mesh's make every row come from memory 3.7 times. So each vertex
// is labelled with the lowest number within a few hops, and vertices are summed in order of their labels.
#include "geomops/core/atomics.h"
#include "geomops/group/by_index.h"
#include "graph.h"

namespace geomops::graphconv {
namespace {

struct OwnLabels {
  int *labels, *other_labels;

  GEOMOPS_HD void operator()(int64_t vertex) const { labels[vertex] = other_labels[vertex] = static_cast<int>(vertex); }
};

// One hop, both ways along an edge. It reads one array and lowers the other, so the order of edges does not matter.
struct SpreadLabels {
  Edges edges;
  const int* from;
  int* to;

  GEOMOPS_HD void operator()(int64_t edge) const {
    const int term = static_cast<int>(edge) * edges.terms_per_edge(), a = edges.receiver(term), b = edges.sender(term);
    const int lowest = std::min(from[a], from[b]);
    if (lowest < a) atomic::lower_to(to + a, lowest);
    if (lowest < b) atomic::lower_to(to + b, lowest);
  }
};

struct LabelSlots {
  const int* labels;
  int shift;

  GEOMOPS_HD Slot operator()(int64_t vertex) const {
    return {static_cast<uint32_t>(labels[vertex] >> shift), static_cast<int>(vertex)};
  }
};

struct RankVertices {
  const Slot* sorted;
  int *vertices, *ranks;

  GEOMOPS_HD void operator()(int64_t rank) const {
    const int vertex = sorted[rank].row;
    vertices[rank] = vertex;
    ranks[vertex] = static_cast<int>(rank);
  }
};

// Writes the vertices in clustered order, and returns each one's rank in it.
template <typename Backend>
Scratch<int> cluster(const Backend& on, const Edges& edges, int hops, int* vertices) {
  Scratch<int> ranks(on, edges.verts);
  const Scratch<Slot> sorted(on, edges.verts);
  int *from = ranks.data(), *to = vertices;  // both hold labels until the sort has read them
  parallel_for(on, edges.verts, OwnLabels{from, to});
  for (int hop = 0; hop < hops; ++hop, std::swap(from, to))
    parallel_for(on, edges.count, SpreadLabels{edges, from, to});
  // After two hops, the vertices of 1,024 labels still fit in the cache together, and that saves the sort a pass.
  const int shift = hops <= 2 ? 10 : 0;
  sort_slots(on, edges.verts, edges.verts >> shift, LabelSlots{from, shift}, sorted.data());
  parallel_for(on, edges.verts, RankVertices{sorted.data(), vertices, ranks.data()});
  return ranks;
}

}  // namespace

template <typename Backend>
Tensor Sorting<Backend>::sort_edges(const Backend& on, const Tensor& edges, int64_t verts, int direction, bool weighted,
                                    int hops) {
  const Edges graph(edges, verts, direction);
  Tensor layout = empty(on, Dtype::int32, {Layout::length(graph, hops > 0)});
  const Scratch<int> ranks = hops > 0 ? cluster(on, graph, hops, Layout(layout, graph).vertices) : Scratch<int>{};
  group_by_index(on, graph.terms(), graph.verts, TermSlots{graph, weighted, ranks.data()}, layout.as<Slot>(),
                 layout.as<int>() + int64_t{2} * graph.terms());
  return layout;
}

template struct Sorting<Backend>;

}  // namespace geomops::graphconv
