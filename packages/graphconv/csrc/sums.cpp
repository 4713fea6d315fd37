#include "geomops/group/accumulate.h"
#include "geomops/group/reduce.h"
#include "geomops/group/should_sort.h"
#include "geomops/group/weighted.h"
#include "graph.h"

namespace geomops::graphconv {
namespace {

template <typename T>
struct WeightedEdges {
  Edges edges;
  Matrix<const T> weights;

  GEOMOPS_HD int row(int term) const { return edges.sender(term); }
  GEOMOPS_HD Wide<T> weight(int term) const { return widen(weights(edges.edge(term), 0)); }
};

// A reducer whose groups stand for the given vertices, if there are any.
template <typename Reducer>
struct ToVertices : Reducer {
  const int* vertices;

  template <typename Columns, typename States>
  GEOMOPS_HD void finish(int group, int size, const Columns& columns, const States& states) const {
    Reducer::finish(vertices ? vertices[group] : group, size, columns, states);
  }
};

}  // namespace

template <typename Backend>
Tensor Sums<Backend>::neighbour_sum(const Backend& on, const Tensor& input, const Tensor& edges,
                                    const OptionalTensor& layout, const OptionalTensor&, const OptionalTensor& weights,
                                    const OptionalTensor& base, int direction, std::optional<int> longest, bool mean) {
  require_axes(input, "input", 2);
  const int channels = checked_count(input.columns(), "channels");
  const Edges graph(edges, input.rows(), direction);
  if (weights) require_like(*weights, "weights", input.dtype, {graph.count});
  if (base) require_like(*base, "base", input.dtype, input.shape);
  return dispatch_floating(input.dtype, "input", [&](auto type) {
    using T = typename decltype(type)::type;
    OptionalTensor own_layout;
    if (!layout && should_sort(on.device, graph.terms(), graph.verts, channels)) {
      const int hops = cluster_hops(on.device, graph.verts, int64_t{channels} * sizeof(T));
      own_layout = Sorting<Backend>::sort_edges(on, edges, graph.verts, direction, weights.has_value(), hops);
    }
    Tensor out = empty(on, input.dtype, input.shape);
    const Matrix<const T> rows = input.matrix<const T>();
    const SumResult<T> result{matrix_or_null<const T>(base), mean};
    const RowWidth<T> width(channels, rows, result.initial, out.matrix<T>());
    const auto add = [&](auto terms) {
      using Reducer = Sum<T, decltype(terms)>;
      const Reducer sum{terms, result, out.matrix<T>()};
      if (!layout && !own_layout) {
        return accumulate(on, graph.terms(), graph.verts, width, TermSlots{graph, weights.has_value()}, sum);
      }
      const Layout sorted(layout ? *layout : *own_layout, graph);
      reduce_bounded_segments(on, sorted.segments, longest.value_or(kMaxCount), width,
                              ToVertices<Reducer>{sum, sorted.vertices});
    };
    weights ? add(WeightedRows<T, WeightedEdges<T>>{rows, {graph, weights->matrix<const T>()}}) : add(Rows<T>{rows});
    return out;
  });
}

template struct Sums<Backend>;

}  // namespace geomops::graphconv
