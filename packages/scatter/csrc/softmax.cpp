// Softmax and its logarithms. Each op is one reduction, to a few unrounded numbers a group, and then at most one pass
// over the rows.
#include <cmath>
#include <limits>

#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

template <typename T>
constexpr Wide<T> kMasked = -std::numeric_limits<Wide<T>>::infinity();

// exp(value - peak), which is 1 where both are the same infinity.
template <typename Value>
GEOMOPS_HD Value relative_power(Value value, Value peak) {
  return value == peak ? 1 : std::exp(value - peak);
}

// A group's largest value, the first row that holds it, and the sum of exp(value - peak), which is rescaled whenever
// the peak rises.
template <typename T>
struct Normaliser : Rows<T> {
  using Value = Wide<T>;
  struct State {
    Value peak, total;
    int row;
  };
  static constexpr int kNoRow = -1;

  bool nan_is_absent;  // otherwise NaN or +infinity makes the total NaN, as in torch.softmax
  Value eps;
  Matrix<Value> peaks, totals;  // the totals include eps. Any of the results may be left out
  Matrix<int> winners;
  Matrix<T> logarithms;

  GEOMOPS_HD static void clear(State& state) { state = {kMasked<T>, 0, kNoRow}; }

  GEOMOPS_HD static void merge(State& state, State later) {
    const bool rises = (later.peak > state.peak) | (state.row == kNoRow);
    const State high = rises ? later : state, low = rises ? state : later;
    state = {high.peak, high.total + low.total * relative_power(low.peak, high.peak), high.row};
  }

  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int row) const {
    const Value value = widen(fetched[i]), poison = nan_is_absent ? 0 : value - value;
    if (value != value) return {kMasked<T>, poison, kNoRow};
    return {value, value == kMasked<T> ? 0 : 1 + poison, row};
  }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int, const Columns& columns, const Pack<State, Columns::kCount>& states) const {
    const auto store = [&](const auto& matrix, const auto& element) {
      if (matrix) columns.store(matrix, group, make_pack<Columns::kCount>([&](int i) { return element(states[i]); }));
    };
    store(peaks, [](State state) { return state.peak; });
    store(totals, [&](State state) { return state.total + eps; });
    store(winners, [](State state) { return state.row; });
    store(logarithms,
          [&](State state) { return T(state.row == kNoRow ? 0 : state.peak + std::log(state.total + eps)); });
  }
};

// Finds each group's peak and total, and its winner if that is wanted, and calls then(normaliser) while they last.
template <typename T, typename Backend, typename Then>
void with_normaliser(const Backend& on, const Tensor& src, const GroupsArgument& by, const RowWidth<T>& width,
                     bool nan_is_absent, double eps, bool wants_winners, const Then& then) {
  const int channels = width.columns;
  const int64_t elements = int64_t{by.groups} * channels;
  const Scratch<Wide<T>> numbers(on, 2 * elements);
  const Scratch<int> winners(on, wants_winners ? elements : 0);
  const Normaliser<T> reducer{{src.matrix<const T>()},
                              nan_is_absent,
                              Wide<T>(eps),
                              {numbers.data(), channels},
                              {numbers.data() + elements, channels},
                              {winners.data(), channels},
                              {}};
  reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
  then(reducer);
}

template <typename T, bool kLogarithm>
struct Normalise {
  Normaliser<T> groups;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto values = columns.load(groups.matrix, slot.row);
    const auto peaks = columns.load(groups.peaks, slot.group), totals = columns.load(groups.totals, slot.group);
    return make_pack<Columns::kCount>([&](int i) {
      const Wide<T> value = widen(values[i]), shifted = value - peaks[i];
      if (!kLogarithm) return T(std::exp(shifted) / totals[i]);
      // A masked entry stays so even under a masked peak, unless its group is NaN.
      return T(value == kMasked<T> ? value * (1 + totals[i]) : shifted - std::log(totals[i]));
    });
  }
};

template <bool kLogarithm, typename Backend>
Tensor normalise(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size, double eps) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape);
    const RowWidth<T> width(channels, src.matrix<const T>(), out.matrix<T>());
    with_normaliser(on, src, by, width, false, eps, false, [&](const Normaliser<T>& found) {
      spread(on, by, width, Normalise<T, kLogarithm>{found}, out.matrix<T>());
    });
    return out;
  });
}

// Each row takes its part of the total from its group's gradient. eps is scaled by exp(peak), so it is the winner's.
template <typename T>
struct ShareGrad {
  Normaliser<T> groups;
  Matrix<const Wide<T>> grad;
  Matrix<const T> base;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto values = columns.load(groups.matrix, slot.row);
    const auto peaks = columns.load(groups.peaks, slot.group), totals = columns.load(groups.totals, slot.group);
    const auto winners = columns.load(groups.winners, slot.group);
    const auto grads = columns.load(grad, slot.group);
    const auto bases = base ? columns.load(base, slot.row) : Pack<T, Columns::kCount>{};
    return make_pack<Columns::kCount>([&](int i) {
      const Wide<T> value = widen(values[i]);
      const bool is_absent = value == kMasked<T> || (groups.nan_is_absent && value != value);
      const Wide<T> part = winners[i] == slot.row ? 1 + groups.eps : relative_power(value, peaks[i]);
      return T(widen(bases[i]) + (is_absent ? 0 : grads[i] * part / totals[i]));
    });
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
  return normalise<false>(on, src, groups, size, 0);
}

template <typename Backend>
Tensor Softmax<Backend>::log_softmax(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size,
                                     double eps) {
  return normalise<true>(on, src, groups, size, eps);
}

template <typename Backend>
Tensor Softmax<Backend>::log_sum_exp(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size,
                                     double eps) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape.with_rows(size));
    const Normaliser<T> reducer{{src.matrix<const T>()}, true, Wide<T>(eps), {}, {}, {}, out.matrix<T>()};
    const RowWidth<T> width(channels, reducer.matrix, reducer.logarithms);
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

template <typename Backend>
Tensor Softmax<Backend>::log_sum_exp_gradient(const Backend& on, const Tensor& grad, const Tensor& src,
                                              const Tensor& groups, const OptionalTensor& base, double eps,
                                              bool nan_is_absent) {
  const int channels = checked_channels(src, "src");
  require_like(grad, "grad", wide_dtype(src.dtype), src.shape.with_rows(grad.rows()));
  if (base) require_like(*base, "base", src.dtype, src.shape);
  const GroupsArgument by(groups, src.rows(), grad.rows());
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape);
    const auto grads = grad.matrix<const Wide<T>>();
    const auto bases = matrix_or_null<const T>(base);
    const RowWidth<T> width(channels, src.matrix<const T>(), grads, bases, out.matrix<T>());
    with_normaliser(on, src, by, width, nan_is_absent, eps, true, [&](const Normaliser<T>& found) {
      spread(on, by, width, ShareGrad<T>{found, grads, bases}, out.matrix<T>());
    });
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
