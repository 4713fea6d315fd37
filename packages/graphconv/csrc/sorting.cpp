#include "geomops/group/by_index.h"
#include "graph.h"

namespace geomops::graphconv {

template <typename Backend>
Tensor Sorting<Backend>::sort_edges(const Backend& on, const Tensor& edges, int64_t verts, int direction,
                                    bool weighted) {
  const Edges graph(edges, verts, direction);
  Tensor layout = empty(on, Dtype::int32, {layout_length(graph)});
  group_by_index(on, graph.terms(), graph.verts, TermSlots{graph, weighted}, layout.as<Slot>(),
                 layout_starts(layout, graph));
  return layout;
}

template struct Sorting<Backend>;

}  // namespace geomops::graphconv
