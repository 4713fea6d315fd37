#include "packs.h"

#include <cmath>

#include "pack_scan.h"

namespace geomops::spc {
namespace {

template <typename Value>
struct Product {
  Value value;

  GEOMOPS_HD static Product identity() { return {1}; }
  GEOMOPS_HD static Product of(Value value) { return {value}; }
  GEOMOPS_HD Product then(Product next) const { return {value * next.value}; }
};

// The map h -> scale * h + value.
template <typename Value>
struct Affine {
  Value scale, value;

  GEOMOPS_HD static Affine identity() { return {1, 0}; }
  GEOMOPS_HD static Affine of(Value scale, Value shift) { return {scale, shift}; }
  // The first row's scale takes no part in a result, and must not bring a NaN into it. The fma is spelt out so that
  // every kernel rounds alike.
  GEOMOPS_HD Affine then(Affine next) const {
    return {scale * next.scale, value == 0 ? next.value : std::fma(next.scale, value, next.value)};
  }
};

template <typename T>
struct Difference {
  Matrix<const T> feats;
  Boundaries boundaries;
  bool transposed;
  Matrix<T> out;

  GEOMOPS_HD void operator()(int row, int channel) const {
    boundaries.check(row);
    const bool is_last = boundaries[row + 1], has_other = transposed ? !boundaries[row] : !is_last;
    const Wide<T> other = has_other ? widen(feats(transposed ? row - 1 : row + 1, channel)) : 0;
    out(row, channel) = T(is_last ? other : other - widen(feats(row, channel)));
  }
};

template <typename T>
struct Spread {
  Matrix<const T> totals;
  Packs packs;
  int count;
  Matrix<T> out;

  GEOMOPS_HD void operator()(int row, int channel) const {
    out(row, channel) = totals(packs.checked_pack_of(row, count), channel);
  }
};

int checked_channels(const Tensor& feats, const char* name) {
  require_axes(feats, name, 2);
  return checked_count(feats.columns(), "channels");
}

// Calls body(terms, store) with the terms of a sum or a product of `feats`, and what stores its results in `out`.
template <typename Body>
void dispatch_terms(const Tensor& feats, bool product, const Tensor& out, const Body& body) {
  dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    const Store<T> store{out.matrix<T>()};
    product ? body(Terms<T, Product<Wide<T>>>{{feats.matrix<const T>()}}, store)
            : body(Terms<T, Sum<Wide<T>>>{{feats.matrix<const T>()}}, store);
  });
}

template <typename Source, typename T>
void scan_rows(const Backend& on, const Packs& packs, int channels, bool exclusive, const Source& terms,
               Store<T> store) {
  channels < 8 ? scan_packs<kNarrowRun>(on, packs, channels, exclusive, terms, store)
               : scan_packs<kWideRun>(on, packs, channels, exclusive, terms, store);
}

}  // namespace

template <typename Backend>
Tensor PackOps<Backend>::pack_diff(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool transposed) {
  const int channels = checked_channels(feats, "feats");
  const Boundaries marks(boundaries, feats.rows());
  return dispatch_floating(feats.dtype, "feats", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, feats.dtype, feats.shape);
    for_elements(on, marks.rows, channels, Difference<T>{feats.matrix<const T>(), marks, transposed, out.matrix<T>()});
    return out;
  });
}

template <typename Backend>
Tensor PackOps<Backend>::pack_reduce(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool product) {
  const int channels = checked_channels(feats, "feats");
  PackIndex index(on, Boundaries(boundaries, feats.rows()));
  const int count = index.count(on);
  Tensor out = empty(on, feats.dtype, {count, channels});
  dispatch_terms(feats, product, out, [&](const auto& terms, const auto& store) {
    reduce_packs(on, index.packs(), count, channels, terms, store);
  });
  return out;
}

template <typename Backend>
Tensor PackOps<Backend>::pack_spread(const Backend& on, const Tensor& totals, const Tensor& boundaries) {
  const int channels = checked_channels(totals, "totals"), count = checked_count(totals.rows(), "packs");
  const PackIndex index(on, Boundaries(boundaries, boundaries.rows()));
  const Packs packs = index.packs();
  return dispatch_floating(totals.dtype, "totals", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, totals.dtype, {packs.rows, channels});
    for_elements(on, packs.rows, channels, Spread<T>{totals.matrix<const T>(), packs, count, out.matrix<T>()});
    return out;
  });
}

template <typename Backend>
Tensor PackOps<Backend>::pack_scan(const Backend& on, const Tensor& feats, const Tensor& boundaries, bool product,
                                   bool exclusive, bool reverse) {
  const int channels = checked_channels(feats, "feats");
  const PackIndex index(on, Boundaries(boundaries, feats.rows()));
  Tensor out = empty(on, feats.dtype, feats.shape);
  dispatch_terms(feats, product, out, [&](const auto& terms, const auto& store) {
    scan_rows(on, index.packs(reverse), channels, exclusive, terms, store);
  });
  return out;
}

template <typename Backend>
Tensor PackOps<Backend>::pack_recur(const Backend& on, const Tensor& scale, const Tensor& shift,
                                    const Tensor& boundaries, bool reverse) {
  const int channels = checked_channels(scale, "scale");
  require(scale.dtype == Dtype::float32 || scale.dtype == Dtype::float64, "scale is ", scale.dtype,
          ", expected float32 or float64");
  require_like(shift, "shift", scale.dtype, scale.shape);
  const PackIndex index(on, Boundaries(boundaries, scale.rows()));
  return dispatch_floating(scale.dtype, "scale", [&](auto type) {
    using T = Wide<typename decltype(type)::type>;  // so that no kernel is built for the types just refused
    Tensor out = empty(on, scale.dtype, scale.shape);
    const Terms<T, Affine<T>, 2> terms{{scale.matrix<const T>(), shift.matrix<const T>()}};
    scan_rows(on, index.packs(reverse), channels, true, terms, Store<T>{out.matrix<T>()});
    return out;
  });
}

template struct PackOps<Backend>;

}  // namespace geomops::spc
