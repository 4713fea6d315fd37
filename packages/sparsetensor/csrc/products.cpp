#include "products.h"

#include "geomops/core/map_rows.h"
#include "geomops/core/sum_channels.h"
#include "geomops/group/reduce.h"
#include "geomops/group/weighted.h"
#include "groups.h"

namespace geomops::sparsetensor {
namespace {

// One end of every term: the row that an index names, or the term's own row if there is no index.
struct End {
  GroupIndex index;
  bool given;

  GEOMOPS_HD int operator()(int row, int column) const { return given ? index(row, column) : row; }
  GEOMOPS_HD bool has(int end) const { return end < index.groups; }
};

struct Terms {
  End target, source;

  Terms(const OptionalTensor& targets, int64_t target_rows, const OptionalTensor& sources, int64_t source_rows)
      : target(end(targets, sources, "rows", target_rows)), source(end(sources, targets, "cols", source_rows)) {}

  GEOMOPS_HD int width() const { return target.index.width; }

 private:
  static End end(const OptionalTensor& own, const OptionalTensor& other, const char* name, int64_t rows) {
    require(own || other, "a sparse matrix needs rows, cols or both");
    const Tensor& index = own ? *own : *other;
    require_axes(index, name, 2);
    require(!other || other->shape == index.shape, "rows and cols differ in shape");
    require(own || index.rows() == rows, "a table has ", index.rows(), " rows, expected ", rows);
    return {{index, name, rows, !other}, own.has_value()};
  }
};

// For a reduction whose slots name the sparse matrix's terms.
template <typename W>
struct SourceOfTerm {
  End end;
  Matrix<const W> weights;

  GEOMOPS_HD int row(int term) const { return end(term / end.index.width, term % end.index.width); }
  GEOMOPS_HD W weight(int term) const { return weights(term / end.index.width, term % end.index.width); }
};

// A row of the product when the terms are in order of their targets already, so that nothing needs sorting.
template <typename T>
struct TableRow {
  Matrix<const T> values;
  End source;
  Matrix<const Wide<T>> weights;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t row, const Columns& columns) const {
    Pack<Wide<T>, Columns::kCount> total{};
    for (int column = 0; column < source.index.width; ++column) {
      const int from = source(static_cast<int>(row), column);
      if (!source.has(from)) continue;
      const auto fetched = columns.view(values, from);
      const Wide<T> weight = weights(row, column);
      GEOMOPS_UNROLL
      for (int i = 0; i < Columns::kCount; ++i) total[i] += weight * widen(fetched[i]);
    }
    return make_pack<Columns::kCount>([&](int i) { return T(total[i]); });
  }
};

template <typename T>
struct TermDot {
  Matrix<const T> left, right;
  Terms terms;
  int channels;
  Wide<T>* out;

  GEOMOPS_HD Pack<Wide<T>, 1> part(int term, int first, int step) const {
    const int row = term / terms.width(), column = term % terms.width();
    const int target = terms.target(row, column), source = terms.source(row, column);
    Wide<T> sum = 0;
    if (terms.target.has(target) && terms.source.has(source)) {
      for (int channel = first; channel < channels; channel += step) {
        sum += widen(left(target, channel)) * widen(right(source, channel));
      }
    }
    return {sum};
  }
  GEOMOPS_HD void store(int term, Pack<Wide<T>, 1> sum) const { out[term] = sum[0]; }
};

Dtype weight_dtype(const Tensor& values) { return values.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32; }

}  // namespace

template <typename Backend>
Tensor Products<Backend>::sparse_product(const Backend& on, const Tensor& values, const OptionalTensor& targets,
                                         const OptionalTensor& sources, const Tensor& weights, int64_t size) {
  const int channels = channels_of(values, "features");
  const Terms terms(targets, size, sources, values.rows());
  require_like(weights, "weights", weight_dtype(values), (targets ? targets : sources)->shape);
  return dispatch_floating(values.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, {size, channels});
    const TableRow<T> rows{values.matrix<const T>(), terms.source, weights.matrix<const Wide<T>>()};
    const RowWidth<T> width(channels, rows.values, out.matrix<T>());
    if (targets) {
      const Tensor layout = Groups<Backend>::layout_of(on, terms.target.index);
      const Sum<T, WeightedRows<T, SourceOfTerm<Wide<T>>>> sum{
          {rows.values, {rows.source, rows.weights}}, {{}, false}, out.matrix<T>()};
      reduce_segments(on, segments_of(layout, terms.target.index.count), width, sum);
    } else {
      map_rows(on, size, width, rows, out.matrix<T>());
    }
    return out;
  });
}

template <typename Backend>
Tensor Products<Backend>::term_dots(const Backend& on, const Tensor& left, const Tensor& right,
                                    const OptionalTensor& targets, const OptionalTensor& sources) {
  const int channels = channels_of(left, "left");
  require_like(right, "right", left.dtype, {right.rows(), channels});
  const Terms terms(targets, left.rows(), sources, right.rows());
  return dispatch_floating(left.dtype, "left", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, weight_dtype(left), (targets ? targets : sources)->shape);
    const TermDot<T> dot{left.matrix<const T>(), right.matrix<const T>(), terms, channels, out.as<Wide<T>>()};
    sum_channels(on, terms.target.index.count, channels, dot);
    return out;
  });
}

template struct Products<Backend>;

}  // namespace geomops::sparsetensor
