// Trilinear interpolation and its derivatives. See Interpolation in structure.h.
#include "geomops/core/map_rows.h"
#include "geomops/core/sum_channels.h"
#include "geomops/group/by_index.h"
#include "geomops/group/reduce.h"
#include "geomops/group/weighted.h"
#include "samples.h"
#include "structure.h"

namespace geomops::spc {
namespace {

template <typename T>
struct Blend {
  Samples samples;
  Matrix<const T> feats;
  int axes;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t sample, const Columns& columns) const {
    constexpr int kCount = Columns::kCount;
    Pack<Wide<T>, kCount> sum{};
    if (const int node = samples.node(sample); node >= 0) {
      const auto stencil = samples.stencil<Wide<T>>(sample, node);
      const auto corners = samples.corners_of(node);
      const auto rows = make_pack<8>([&](int j) { return columns.view(feats, corners[j]); });
      GEOMOPS_UNROLL
      for (int j = 0; j < 8; ++j) {
        const Wide<T> weight = stencil.weight(j, axes);
        GEOMOPS_UNROLL
        for (int i = 0; i < kCount; ++i) sum[i] += weight * widen(rows[j][i]);
      }
    }
    return make_pack<kCount>([&](int i) { return T(sum[i]); });
  }
};

// A term is one corner of one sample. Terms are grouped by corner, and their weights are left on the way.
template <typename W>
struct SlotOfTerm {
  Samples samples;
  int axes;
  W* weights;

  GEOMOPS_HD Slot operator()(int64_t term) const {
    const int sample = term / 8, j = term % 8, node = samples.node(sample);
    weights[term] = node < 0 ? 0 : samples.stencil<W>(sample, node).weight(j, axes);
    return {static_cast<uint32_t>(node < 0 ? samples.corners() : samples.corner(node, j)), static_cast<int>(term)};
  }
};

template <typename W>
struct SampleOfTerm {
  const W* weights;

  GEOMOPS_HD int row(int term) const { return term >> 3; }
  GEOMOPS_HD W weight(int term) const { return weights[term]; }
};

template <typename T>
struct Slopes {
  using Vector = Pack<Wide<T>, 3>;
  Samples samples;
  Matrix<const T> feats, grad;
  int channels, axes;
  void* out;
  bool out_is_double;

  GEOMOPS_HD Vector part(int sample, int first, int step) const {
    Vector slope{};
    const int node = samples.node(sample);
    if (node < 0) return slope;
    const auto stencil = samples.stencil<Wide<T>>(sample, node);
    const auto corners = samples.corners_of(node);
    Pack<Wide<T>, 8> dots{};
    for (int channel = first; channel < channels; channel += step) {
      const Wide<T> factor = widen(grad(sample, channel));
      GEOMOPS_UNROLL
      for (int j = 0; j < 8; ++j) dots[j] += factor * widen(feats(corners[j], channel));
    }
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      if (axes & 4 >> axis) continue;  // the weights are linear along each axis
      GEOMOPS_UNROLL
      for (int j = 0; j < 8; ++j) slope[axis] += stencil.weight(j, axes | 4 >> axis) * dots[j];
    }
    return slope;
  }

  GEOMOPS_HD void store(int64_t sample, const Vector& slope) const {
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      if (out_is_double) {
        static_cast<double*>(out)[3 * sample + axis] = slope[axis];
      } else {
        static_cast<float*>(out)[3 * sample + axis] = slope[axis];
      }
    }
  }
};

int checked_channels(const Tensor& matrix, const char* name) {
  require_axes(matrix, name, 2);
  return checked_count(matrix.columns(), "channels");
}

}  // namespace

template <typename Backend>
Tensor Interpolation<Backend>::blend(const Backend& on, const Tensor& coords, const Tensor& pidx,
                                     const Tensor& point_hierarchy, const Tensor& trinkets, const Tensor& feats,
                                     int level, int axes) {
  const int channels = checked_channels(feats, "feats");
  const Samples samples(coords, pidx, point_hierarchy, trinkets, feats.rows(), level);
  return dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, feats.dtype, {coords.rows(), coords.shape[1], channels});
    const Matrix<T> rows{out.as<T>(), channels};
    const Blend<T> body{samples, feats.matrix<const T>(), axes};
    map_rows(on, samples.size(), RowWidth<T>(channels, body.feats, rows), body, rows);
    return out;
  });
}

template <typename Backend>
Tensor Interpolation<Backend>::spread(const Backend& on, const Tensor& coords, const Tensor& pidx,
                                      const Tensor& point_hierarchy, const Tensor& trinkets, const Tensor& grad,
                                      int64_t corners, int level, int axes) {
  const int channels = checked_channels(grad, "grad");
  const Samples samples(coords, pidx, point_hierarchy, trinkets, corners, level);
  require_like(grad, "grad", grad.dtype, {samples.size(), channels});
  const int terms = checked_count(8 * int64_t{samples.size()}, "corners of samples");
  return dispatch_floating(grad.dtype, "grad", [&](auto type) {
    using T = typename decltype(type)::type;
    const Scratch<Slot> slots(on, terms);
    const Scratch<int> starts(on, corners + 1);
    const Scratch<Wide<T>> weights(on, terms);
    const SlotOfTerm<Wide<T>> slot_of_term{samples, axes, weights.data()};
    const Segments segments = group_by_index(on, terms, corners, slot_of_term, slots.data(), starts.data());
    Tensor out = empty(on, grad.dtype, {corners, channels});
    const Sum<T, WeightedRows<T, SampleOfTerm<Wide<T>>>> sum{
        {grad.matrix<const T>(), {weights.data()}}, {{}, false}, out.matrix<T>()};
    reduce_segments(on, segments, RowWidth<T>(channels, sum.matrix, sum.out), sum);
    return out;
  });
}

template <typename Backend>
Tensor Interpolation<Backend>::slopes(const Backend& on, const Tensor& coords, const Tensor& pidx,
                                      const Tensor& point_hierarchy, const Tensor& trinkets, const Tensor& feats,
                                      const Tensor& grad, int level, int axes) {
  const int channels = checked_channels(feats, "feats");
  const Samples samples(coords, pidx, point_hierarchy, trinkets, feats.rows(), level);
  require_like(grad, "grad", feats.dtype, {samples.size(), channels});
  return dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, coords.dtype, coords.shape);
    sum_channels(on, samples.size(), channels,
                 Slopes<T>{samples, feats.matrix<const T>(), grad.matrix<const T>(), channels, axes, out.data,
                           out.dtype == Dtype::float64});
    return out;
  });
}

template struct Interpolation<Backend>;

}  // namespace geomops::spc
