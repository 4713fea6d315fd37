// Trilinear interpolation and its derivatives. See Interpolation in structure.h.
#include "geomops/core/map_rows.h"
#include "geomops/group/by_index.h"
#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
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

template <typename T>
struct WeightedRows {
  Matrix<const T> grad;
  const Wide<T>* weights;

  template <typename Row>
  struct Term {
    Row row;
    Wide<T> weight;
  };

  template <typename Columns>
  GEOMOPS_HD auto fetch(int64_t term, const Columns& columns) const {
    return Term<decltype(columns.view(grad, 0))>{columns.view(grad, term >> 3), weights[term]};
  }
  template <typename Fetched>
  GEOMOPS_HD Wide<T> lift(const Fetched& term, int i, int) const {
    return term.weight * widen(term.row[i]);
  }
};

template <typename T>
struct Slopes {
  using Vector = Pack<Wide<T>, 3>;
  Samples samples;
  Matrix<const T> feats, grad;
  int channels, axes;
  void* out;
  bool out_is_double;

  // The part of a sample's result that comes from every step-th channel.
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

#ifdef __CUDACC__

constexpr int kThreads = 256;

// A sample is shared by `lanes` neighbouring lanes of a warp, a power of two, which add their parts by shuffles.
template <typename T>
__global__ void __launch_bounds__(kThreads) slopes_kernel(const __grid_constant__ Slopes<T> slopes) {
  begin_kernel();
  const int lanes = blockDim.x, sample = blockIdx.x * blockDim.y + threadIdx.y;
  const bool exists = sample < slopes.samples.size();
  auto slope = exists ? slopes.part(sample, threadIdx.x, lanes) : typename Slopes<T>::Vector{};
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) slope[axis] += __shfl_xor_sync(kAllLanes, slope[axis], distance);
  }
  if (exists && threadIdx.x == 0) slopes.store(sample, slope);
}

template <typename T>
void run(const Cuda& on, const Slopes<T>& slopes) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes * 4 < slopes.channels) lanes *= 2;
  launch<slopes_kernel<T>>(on, {ceil_div(slopes.samples.size(), kThreads / lanes), dim3(lanes, kThreads / lanes)},
                           slopes);
}

#else

template <typename T>
void run(const Cpu& on, const Slopes<T>& slopes) {
  for_items(on, Ranges(on, slopes.samples.size(), 8 * int64_t{slopes.channels}),
            [=](int64_t sample) { slopes.store(sample, slopes.part(sample, 0, 1)); });
}

#endif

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
    const Sum<T, WeightedRows<T>> sum{{grad.matrix<const T>(), weights.data()}, {{}, false}, out.matrix<T>()};
    reduce_segments(on, segments, RowWidth<T>(channels, sum.grad, sum.out), sum);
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
    run(on, Slopes<T>{samples, feats.matrix<const T>(), grad.matrix<const T>(), channels, axes, out.data,
                      out.dtype == Dtype::float64});
    return out;
  });
}

template struct Interpolation<Backend>;

}  // namespace geomops::spc
