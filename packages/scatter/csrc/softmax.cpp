// Softmax and its logarithms. Each op is one reduction, to a few unrounded numbers a group, and then at most one pass
// over the rows. A choice below is always between two locals, or the host compiler would not vectorise its loop.
#include <cmath>
#include <limits>

#include "decay.h"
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
  return decay(value == peak ? Value{0} : value - peak);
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

  Value poison;  // what NaN or +infinity adds to a total: NaN, as in torch.softmax, or 0 if NaN is absent
  Value eps;
  Matrix<Value> peaks, totals, log_totals;  // the totals include eps. Any of the results may be left out
  Matrix<int> winners;
  Matrix<T> logarithms;

  GEOMOPS_HD static void clear(State& state) { state = {kMasked<T>, 0, kNoRow}; }

  GEOMOPS_HD static void merge(State& state, State later) {
    const State old = state;
    const bool rises = (later.peak > old.peak) | (old.row == kNoRow);
    const Value high = rises ? later.peak : old.peak, low = rises ? old.peak : later.peak;
    const Value kept = rises ? later.total : old.total, rescaled = rises ? old.total : later.total;
    state.row = rises ? later.row : old.row;
    state.peak = high;
    state.total = kept + rescaled * relative_power(low, high);
  }

  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int row) const {
    const Value value = widen(fetched[i]), term = value > kMasked<T> ? 1 : 0;
    const Value poisoned = term + poison;
    return {value > kMasked<T> ? value : kMasked<T>, value < -kMasked<T> ? term : poisoned,
            value == value ? row : kNoRow};
  }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int, const Columns& columns, const Pack<State, Columns::kCount>& states) const {
    const auto store = [&](const auto& matrix, const auto& element) {
      if (matrix) columns.store(matrix, group, make_pack<Columns::kCount>([&](int i) { return element(states[i]); }));
    };
    store(peaks, [](State state) { return state.peak; });
    store(totals, [&](State state) { return state.total + eps; });
    store(log_totals, [&](State state) { return std::log(state.total + eps); });
    store(winners, [](State state) { return state.row; });
    store(logarithms,
          [&](State state) { return T(state.row == kNoRow ? 0 : state.peak + std::log(state.total + eps)); });
  }
};

// What a pass over the rows needs of each group, beside its peak.
enum class Needs { total, log_total, total_and_winner };

// Finds those, and calls then(normaliser) while they last.
template <typename T, typename Backend, typename Then>
void with_normaliser(const Backend& on, const Tensor& src, const GroupsArgument& by, const RowWidth<T>& width,
                     bool nan_is_absent, double eps, Needs needs, const Then& then) {
  const int channels = width.columns;
  const int64_t elements = int64_t{by.groups} * channels;
  const Scratch<Wide<T>> numbers(on, 2 * elements);
  const Scratch<int> winners(on, needs == Needs::total_and_winner ? elements : 0);
  const Matrix<Wide<T>> second{numbers.data() + elements, channels}, none;
  const Normaliser<T> reducer{{src.matrix<const T>()},
                              nan_is_absent ? 0 : std::numeric_limits<Wide<T>>::quiet_NaN(),
                              Wide<T>(eps),
                              {numbers.data(), channels},
                              needs == Needs::log_total ? none : second,
                              needs == Needs::log_total ? second : none,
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
    const auto peaks = columns.load(groups.peaks, slot.group);
    const auto totals = columns.load(kLogarithm ? groups.log_totals : groups.totals, slot.group);
    return make_pack<Columns::kCount>([&](int i) {
      const Wide<T> value = widen(values[i]), shifted = value - peaks[i];
      if (!kLogarithm) return T(decay(shifted) / totals[i]);
      // A masked entry stays so even under a masked peak, unless its group is NaN.
      return T((value == kMasked<T>)&(totals[i] == totals[i]) ? value : shifted - totals[i]);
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
    with_normaliser(
        on, src, by, width, false, eps, kLogarithm ? Needs::log_total : Needs::total,
        [&](const Normaliser<T>& found) { spread(on, by, width, Normalise<T, kLogarithm>{found}, out.matrix<T>()); });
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
    const Wide<T> eps = groups.eps, poison = groups.poison;
    const auto bases = base ? columns.load(base, slot.row) : Pack<T, Columns::kCount>{};
    return make_pack<Columns::kCount>([&](int i) {
      const Wide<T> value = widen(values[i]);
      const Wide<T> part = relative_power(value, peaks[i]) + (winners[i] == slot.row ? eps : 0);
      const Wide<T> share = grads[i] * part / totals[i];
      return T(widen(bases[i]) + (value > kMasked<T> ? share : value == value ? 0 : poison));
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
    const Normaliser<T> reducer{{src.matrix<const T>()}, 0, Wide<T>(eps), {}, {}, {}, {}, out.matrix<T>()};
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
    with_normaliser(on, src, by, width, nan_is_absent, eps, Needs::total_and_winner, [&](const Normaliser<T>& found) {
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
