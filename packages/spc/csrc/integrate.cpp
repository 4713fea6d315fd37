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

template <typename T>
struct WeightedFeats {
  Matrix<const T> feats;
  const T* weights;

  GEOMOPS_HD Sum<Wide<T>> operator()(int row, int channel) const {
    return {widen(weights[row]) * widen(feats(row, channel))};
  }
};

// What a row's weight gives to the gradients of tau: `own` to its own, and minus `shade` to those before it.
template <typename Value>
struct alignas(2 * sizeof(Value)) Influence {
  Value own, shade;
};

// Writes the gradient of feats. The first of the items that share a row also works out its influence.
template <typename T>
struct RowGradients {
  using Value = Wide<T>;
  Packs packs;
  int count, channels;
  Matrix<const T> grad_totals, grad_weights, feats, tau;
  Matrix<const Value> transmittance;
  bool exclusive;
  Matrix<T> grad_feats;
  Influence<Value>* influence;

  GEOMOPS_HD void operator()(int row, int lane) const {
    const int pack = packs.checked_pack_of(row, count);
    const Value thickness = widen(tau(row, 0)), reaching = transmittance(row, 0);
    const Value weight = reaching * opacity(thickness);
    for (int channel = lane; channel < channels; channel += lanes(channels)) {
      grad_feats(row, channel) = T(weight * widen(grad_totals(pack, channel)));
    }
    if (lane > 0) return;
    Value grad_weight = grad_weights ? widen(grad_weights(row, 0)) : 0;
    for (int channel = 0; channel < channels; ++channel) {
      grad_weight += widen(grad_totals(pack, channel)) * widen(feats(row, channel));
    }
    const Value shade = grad_weight * weight;
    influence[row] = {grad_weight * reaching * std::exp(-thickness) - (exclusive ? 0 : shade), shade};
  }

  // How many items share a row: on CUDA, enough that wide rows are stored in whole sectors.
  GEOMOPS_HD static int lanes(int channels) { return std::is_same_v<Backend, Cuda> && channels >= 8 ? 8 : 1; }
};

template <typename Value>
struct Shades {
  const Influence<Value>* influence;

  GEOMOPS_HD Sum<Value> operator()(int row, int) const { return {influence[row].shade}; }
};

// Receives the sums of the shades after each row.
template <typename T>
struct StoreTauGradient {
  const Influence<Wide<T>>* influence;
  T* grad_tau;

  GEOMOPS_HD void operator()(int row, int, Sum<Wide<T>> shaded) const {
    grad_tau[row] = T(influence[row].own - shaded.value);
  }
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
    scan_packs(on, index.packs(), 1, exclusive, Elements<T, Sum<Wide<T>>>{tau.matrix<const T>()},
               StoreWeights<T>{tau.matrix<const T>(), weights.as<T>(), transmittance.as<Wide<T>>()});
    Tensor totals = empty(on, feats.dtype, {count, channels});
    reduce_packs(on, index.packs(), count, channels, WeightedFeats<T>{feats.matrix<const T>(), weights.as<T>()},
                 Store<T>{totals.matrix<T>()});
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
    const Scratch<Influence<Wide<T>>> influence(on, feats.rows());
    Tensor grad_feats = empty(on, feats.dtype, feats.shape);
    for_elements(
        on, feats.rows(), RowGradients<T>::lanes(channels),
        RowGradients<T>{index.packs(), count, channels, grad_totals.matrix<const T>(),
                        matrix_or_null<const T>(grad_weights), feats.matrix<const T>(), tau.matrix<const T>(),
                        transmittance.matrix<const Wide<T>>(), exclusive, grad_feats.matrix<T>(), influence.data()},
        channels);
    Tensor grad_tau = empty(on, tau.dtype, tau.shape);
    scan_packs(on, index.packs(true), 1, true, Shades<Wide<T>>{influence.data()},
               StoreTauGradient<T>{influence.data(), grad_tau.as<T>()});
    return std::tuple(std::move(grad_feats), std::move(grad_tau));
  });
}

template struct Integration<Backend>;

}  // namespace geomops::spc
