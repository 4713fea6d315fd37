// Each direction is one reduction, to a few unrounded numbers a group, and then one pass over the rows.
#include <cmath>
#include <limits>

#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

// A group's largest value, and the sum of exp(value - peak), rescaled whenever the peak rises.
template <typename T>
struct Normaliser : Rows<T> {
  using Value = Wide<T>;
  struct State {
    Value peak, total;
  };
  static constexpr Value kMasked = -std::numeric_limits<Value>::infinity();
  Matrix<State> out;

  GEOMOPS_HD static void clear(State& state) { state = {kMasked, 0}; }

  GEOMOPS_HD static void merge(State& state, State later) {
    const State high = later.peak > state.peak ? later : state, low = later.peak > state.peak ? state : later;
    // Under a masked peak the total is 0, or the NaN of a value that no peak could be compared with.
    state = {high.peak, high.total + low.total * (low.peak == kMasked ? 1 : std::exp(low.peak - high.peak))};
  }

  // value - value is NaN for NaN and +infinity, which then reaches the whole group, as in torch.softmax.
  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int) const {
    const Value value = widen(fetched[i]);
    return {value, value == kMasked ? 0 : 1 + (value - value)};
  }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int, const Columns& columns, const Pack<State, Columns::kCount>& states) const {
    columns.store(out, group, states);
  }
};

template <typename T>
struct Normalise {
  Matrix<const T> src;
  Matrix<const typename Normaliser<T>::State> normalisers;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto values = columns.load(src, slot.row);
    const auto group = columns.load(normalisers, slot.group);
    return make_pack<Columns::kCount>(
        [&](int i) { return T(std::exp(widen(values[i]) - group[i].peak) / group[i].total); });
  }
};

// The terms grad * result.
template <typename T>
struct WeightedGrad {
  using Value = Wide<T>;
  Matrix<const T> grad, result;

  template <typename Columns>
  GEOMOPS_HD auto fetch(int64_t row, const Columns& columns) const {
    return make_pack<2>([&](int which) { return columns.view(which == 0 ? grad : result, row); });
  }
  template <typename Fetched>
  GEOMOPS_HD Value lift(const Fetched& fetched, int i, int) const {
    return widen(fetched[0][i]) * widen(fetched[1][i]);
  }
};

template <typename T>
struct CentreGrad {
  WeightedGrad<T> terms;
  Matrix<const Wide<T>> expected_grad;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto both = terms.fetch(slot.row, columns);
    const auto expected = columns.load(expected_grad, slot.group);
    return make_pack<Columns::kCount>([&](int i) { return T(widen(both[1][i]) * (widen(both[0][i]) - expected[i])); });
  }
};

}  // namespace

template <typename Backend>
Tensor Softmax<Backend>::softmax(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape);
    const Scratch<typename Normaliser<T>::State> states(on, size * channels);
    const Normaliser<T> reducer{{src.matrix<const T>()}, {states.data(), channels}};
    const RowWidth<T> width(channels, reducer.matrix, out.matrix<T>());
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    spread(on, by, width, Normalise<T>{reducer.matrix, reducer.out}, out.matrix<T>());
    return out;
  });
}

template <typename Backend>
Tensor Softmax<Backend>::softmax_gradient(const Backend& on, const Tensor& grad, const Tensor& result,
                                          const Tensor& groups, int64_t size) {
  const int channels = checked_channels(result, "result");
  require_like(grad, "grad", result.dtype, result.shape);
  const GroupsArgument by(groups, result.rows(), size);
  return dispatch_floating(result.dtype, "result", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, result.dtype, result.shape);
    const Scratch<Wide<T>> expected(on, size * channels);
    const WeightedGrad<T> terms{grad.matrix<const T>(), result.matrix<const T>()};
    const Sum<Wide<T>, WeightedGrad<T>> reducer{terms, {{}, false}, {expected.data(), channels}};
    const RowWidth<T> width(channels, terms.grad, terms.result, out.matrix<T>());
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    spread(on, by, width, CentreGrad<T>{terms, reducer.out}, out.matrix<T>());
    return out;
  });
}

template struct Softmax<Backend>;

}  // namespace geomops::scatter
