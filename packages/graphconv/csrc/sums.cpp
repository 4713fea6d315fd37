#include "geomops/group/accumulate.h"
#include "geomops/group/reduce.h"
#include "graph.h"

namespace geomops::graphconv {
namespace {

// The terms weight * row.
template <typename T>
struct WeightedRows {
  using Value = Wide<T>;
  Matrix<const T> input, weights;
  Edges edges;

  template <typename Row>
  struct Fetched {
    Row row;
    Value weight;
  };

  template <typename Columns>
  GEOMOPS_HD auto fetch(int term, const Columns& columns) const {
    const auto row = columns.view(input, edges.sender(term));
    return Fetched<std::remove_const_t<decltype(row)>>{row, widen(weights(edges.edge(term), 0))};
  }
  template <typename Row>
  GEOMOPS_HD Value lift(const Fetched<Row>& fetched, int i, int) const {
    return fetched.weight * widen(fetched.row[i]);
  }
};

}  // namespace

template <typename Backend>
Tensor Sums<Backend>::neighbour_sum(const Backend& on, const Tensor& input, const Tensor& edges,
                                    const OptionalTensor& layout, const OptionalTensor& weights,
                                    const OptionalTensor& base, int direction, bool mean) {
  require_axes(input, "input", 2);
  const int channels = checked_count(input.columns(), "channels");
  const Edges graph(edges, input.rows(), direction);
  if (layout) {
    require_like(*layout, "layout", Dtype::int32, {layout_length(graph)});
    require(layout->strides[0] == 1, "layout is not contiguous");
  }
  if (weights) require_like(*weights, "weights", input.dtype, {graph.count});
  if (base) require_like(*base, "base", input.dtype, input.shape);
  return dispatch_floating(input.dtype, "input", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, input.dtype, input.shape);
    const Matrix<const T> rows = input.matrix<const T>();
    const SumResult<T> result{matrix_or_null<const T>(base), mean};
    const RowWidth<T> width(channels, rows, result.initial, out.matrix<T>());
    const auto add = [&](auto terms) {
      const Sum<T, decltype(terms)> sum{terms, result, out.matrix<T>()};
      if (layout) {
        reduce_segments(on, {layout->as<Slot>(), layout_starts(*layout, graph), graph.terms(), graph.verts}, width,
                        sum);
      } else {
        accumulate(on, graph.terms(), graph.verts, width, TermSlots{graph, weights.has_value()}, sum);
      }
    };
    weights ? add(WeightedRows<T>{rows, weights->matrix<const T>(), graph}) : add(Rows<T>{rows});
    return out;
  });
}

template struct Sums<Backend>;

}  // namespace geomops::graphconv
