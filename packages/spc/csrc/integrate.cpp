#include <cmath>

#include "pack_scan.h"
#include "packs.h"

namespace geomops::spc {
namespace {

template <typename Value>
GEOMOPS_HD Value opacity(Value tau) {
  return -std::expm1(-tau);
}

// Receives the running sums of tau.
template <typename T>
struct StoreWeights {
  Matrix<const T> tau;
  T* weights;
  Wide<T>* transmittance;

  GEOMOPS_HD void operator()(int row, int, Sum<Wide<T>> depth) const {
    const Wide<T> reaching = std::exp(-depth.value);
    weights[row] = T(reaching * opacity(widen(tau(row, 0))));
    transmittance[row] = reaching;
  }
};

// Writes the gradient of feats. The first of the items that share a row also works out what the row's weight
// gives to the gradients of tau: `own` to its own, and minus `shades` to those before it.
template <typename T>
struct RowGradients {
  using Value = Wide<T>;
  Packs packs;
  int count, channels;
  Matrix<const T> grad_totals, grad_weights, feats, tau;
  Matrix<const Value> transmittance;
  bool exclusive;
  Matrix<T> grad_feats;
  Value *own, *shades;

  GEOMOPS_HD void operator()(int row, int lane) const {
    const int pack = packs.checked_pack_of(row, count);
    const Value thickness = widen(tau(row, 0)), reaching = transmittance(row, 0);
    const Value weight = reaching * opacity(thickness);
    if (lane == 0) {
      Value grad_weight = grad_weights ? widen(grad_weights(row, 0)) : 0;
      for (int channel = 0; channel < channels; ++channel) {
        grad_weight += widen(grad_totals(pack, channel)) * widen(feats(row, channel));
      }
      const Value shade = grad_weight * weight;
      own[row] = grad_weight * reaching * std::exp(-thickness) - (exclusive ? 0 : shade);
      shades[row] = shade;
    }
    for (int channel = lane; channel < channels; channel += lanes(channels)) {
      grad_feats(row, channel) = T(weight * widen(grad_totals(pack, channel)));
    }
  }

  // How many items share a row: on CUDA, enough that wide rows are stored in whole sectors.
  GEOMOPS_HD static int lanes(int channels) { return std::is_same_v<Backend, Cuda> && channels >= 8 ? 8 : 1; }
};

// Receives the sums of the shades after each row.
template <typename T>
struct StoreTauGradient {
  const Wide<T>* own;
  T* grad_tau;

  GEOMOPS_HD void operator()(int row, int, Sum<Wide<T>> shaded) const { grad_tau[row] = T(own[row] - shaded.value); }
};

Dtype wide_dtype(Dtype dtype) { return dtype == Dtype::float64 ? dtype : Dtype::float32; }

int checked_channels(const Tensor& feats, const Tensor& tau) {
  require_axes(feats, "feats", 2);
  require_like(tau, "tau", feats.dtype, {feats.rows(), 1});
  return checked_count(feats.columns(), "channels");
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Integration<Backend>::integrate(const Backend& on, const Tensor& feats,
                                                                   const Tensor& tau, const Tensor& boundaries,
                                                                   bool exclusive) {
  const int channels = checked_channels(feats, tau);
  PackIndex index(on, Boundaries(boundaries, feats.rows()));
  Tensor weights = empty(on, tau.dtype, tau.shape), transmittance = empty(on, wide_dtype(tau.dtype), tau.shape);
  const int count = index.count(on);
  return dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    scan_packs<kNarrowRun>(on, index.packs(), 1, exclusive, Terms<T, Sum<Wide<T>>>{{tau.matrix<const T>()}},
                           StoreWeights<T>{tau.matrix<const T>(), weights.as<T>(), transmittance.as<Wide<T>>()});
    Tensor totals = empty(on, feats.dtype, {count, channels});
    const Matrix<const T> for_every_channel{weights.as<T>(), 1, 0};
    reduce_packs(on, index.packs(), count, channels,
                 Terms<T, Sum<Wide<T>>, 2>{{for_every_channel, feats.matrix<const T>()}}, Store<T>{totals.matrix<T>()});
    return std::tuple(std::move(totals), std::move(weights), std::move(transmittance));
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor> Integration<Backend>::integrate_backward(const Backend& on, const Tensor& grad_totals,
                                                                    const OptionalTensor& grad_weights,
                                                                    const Tensor& feats, const Tensor& tau,
                                                                    const Tensor& transmittance,
                                                                    const Tensor& boundaries, bool exclusive) {
  const int channels = checked_channels(feats, tau), count = checked_count(grad_totals.rows(), "packs");
  require_like(grad_totals, "grad_totals", feats.dtype, {count, channels});
  if (grad_weights) require_like(*grad_weights, "grad_weights", tau.dtype, tau.shape);
  require_like(transmittance, "transmittance", wide_dtype(tau.dtype), tau.shape);
  const PackIndex index(on, Boundaries(boundaries, feats.rows()));
  return dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    const Scratch<Wide<T>> memory(on, 2 * feats.rows());
    Wide<T>*const own = memory.data(), *const shades = own + feats.rows();
    Tensor grad_feats = empty(on, feats.dtype, feats.shape);
    for_elements(on, feats.rows(), RowGradients<T>::lanes(channels),
                 RowGradients<T>{index.packs(), count, channels, grad_totals.matrix<const T>(),
                                 matrix_or_null<const T>(grad_weights), feats.matrix<const T>(), tau.matrix<const T>(),
                                 transmittance.matrix<const Wide<T>>(), exclusive, grad_feats.matrix<T>(), own, shades},
                 channels);
    Tensor grad_tau = empty(on, tau.dtype, tau.shape);
    scan_packs<kNarrowRun>(on, index.packs(true), 1, true, Terms<Wide<T>, Sum<Wide<T>>>{{{shades, 1, 0}}},
                           StoreTauGradient<T>{own, grad_tau.as<T>()});
    return std::tuple(std::move(grad_feats), std::move(grad_tau));
  });
}

template struct Integration<Backend>;

}  // namespace geomops::spc
