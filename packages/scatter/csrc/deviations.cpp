// Distances from each group's mean, in one pass over the rows and as accurate as two.
#include <cmath>
#include <limits>

#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

// The pairwise update of Chan, Golub and LeVeque. The mean is kept as its distance from a pivot, the group's first
// value, so that a large offset costs no digits and equal values give exactly 0.
template <typename T>
struct Moments : Rows<T> {
  using Value = Wide<T>;
  struct State {
    Value mean, squares;
    float pivot;  // any number nearby will do, and a wider one would not fit in shared memory
    int count;
  };
  static constexpr Value kLargestPivot = std::numeric_limits<float>::max();

  Matrix<Value> squares, means;  // either the squares, or the means and their pivots
  Matrix<float> pivots;

  GEOMOPS_HD static void clear(State& state) { state = {}; }

  GEOMOPS_HD static void merge(State& state, State later) {
    const int count = state.count + later.count;
    const float pivot = state.count > 0 ? state.pivot : later.pivot;
    const Value gap = (Value(later.pivot) - pivot) + (later.mean - state.mean);
    const Value share = Value(later.count) / (count > 0 ? count : 1);
    state = {state.mean + gap * share, state.squares + later.squares + gap * (gap * (share * state.count)), pivot,
             count};
  }

  template <typename Fetched>
  GEOMOPS_HD State lift(const Fetched& fetched, int i, int) const {
    const Value value = widen(fetched[i]);
    const float pivot = std::abs(value) <= kLargestPivot ? float(value) : 0;
    return {value - pivot, value - value, pivot, 1};
  }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int, const Columns& columns, const Pack<State, Columns::kCount>& states) const {
    constexpr int kCount = Columns::kCount;
    if (squares) return columns.store(squares, group, make_pack<kCount>([&](int i) { return states[i].squares; }));
    columns.store(means, group, make_pack<kCount>([&](int i) { return states[i].mean; }));
    columns.store(pivots, group, make_pack<kCount>([&](int i) { return states[i].pivot; }));
  }
};

template <typename T>
struct Centre {
  Moments<T> groups;
  Matrix<const Wide<T>> scale;

  template <typename Columns>
  GEOMOPS_HD auto operator()(Slot slot, const Columns& columns) const {
    const auto values = columns.load(groups.matrix, slot.row);
    const auto pivots = columns.load(groups.pivots, slot.group);
    const auto means = columns.load(groups.means, slot.group), scales = columns.load(scale, slot.group);
    return make_pack<Columns::kCount>([&](int i) { return T((widen(values[i]) - pivots[i] - means[i]) * scales[i]); });
  }
};

// A lane takes as few 16-bit columns as it would float32 ones, since each has a state of 16 bytes.
template <typename T>
using Width = RowWidth<Wide<T>>;

}  // namespace

template <typename Backend>
Tensor Deviations<Backend>::squared_distances(const Backend& on, const Tensor& src, const Tensor& groups,
                                              int64_t size) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, wide_dtype(src.dtype), src.shape.with_rows(size));
    const Moments<T> reducer{{src.matrix<const T>()}, out.matrix<Wide<T>>(), {}, {}};
    const Width<T> width(channels, reducer.matrix, reducer.squares);
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

template <typename Backend>
Tensor Deviations<Backend>::centre(const Backend& on, const Tensor& src, const Tensor& groups, const Tensor& scale) {
  const int channels = checked_channels(src, "src");
  require_like(scale, "scale", wide_dtype(src.dtype), src.shape.with_rows(scale.rows()));
  const GroupsArgument by(groups, src.rows(), scale.rows());
  return dispatch_floating(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape);
    const Scratch<Wide<T>> means(on, scale.shape.elements());
    const Scratch<float> pivots(on, scale.shape.elements());
    const Moments<T> reducer{{src.matrix<const T>()}, {}, {means.data(), channels}, {pivots.data(), channels}};
    const Centre<T> body{reducer, scale.matrix<const Wide<T>>()};
    const Width<T> width(channels, reducer.matrix, body.scale, out.matrix<T>());
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    spread(on, by, width, body, out.matrix<T>());
    return out;
  });
}

template struct Deviations<Backend>;

}  // namespace geomops::scatter
