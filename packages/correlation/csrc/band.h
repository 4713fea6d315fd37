// The 1x1 cost volume and its gradients as banded matrix products. Both ignore the window settings.
// V, the volume's type, is T or Wide<T>.
#pragma once

#include "geometry.h"
#include "geomops/core/backend.h"
#include "plain.h"

namespace geomops::correlation {

template <typename T, typename V>
struct Product {
  Geometry geometry;
  Image<const T> input1, input2;
  Volume<V> volume;
  bool tf32;
};

// A band is padded with zeros, which turn an infinity that they meet into NaN. So an element that comes out not
// finite is worked out again by its PlainGradient.
template <typename T, typename V>
struct ProductGradients {
  Gradients<T> gradients;
  Volume<const V> weights;  // the 1x1 volume's gradient
  bool tf32;
};

template <typename T, typename V>
void multiply_bands(const Cpu& on, const Product<T, V>& product);
template <typename T, typename V>
void multiply_bands(const Cpu& on, const ProductGradients<T, V>& product);

template <typename T, typename V>
void multiply_bands(const Cuda& on, const Product<T, V>& product);
template <typename T, typename V>
void multiply_bands(const Cuda& on, const ProductGradients<T, V>& product);

}  // namespace geomops::correlation

// Instantiates multiply_bands for the types that both devices serve.
#define GEOMOPS_INSTANTIATE_BANDS(On, Problem)                                 \
  template void multiply_bands(const On&, const Problem<Half, Half>&);         \
  template void multiply_bands(const On&, const Problem<Half, float>&);        \
  template void multiply_bands(const On&, const Problem<BFloat16, BFloat16>&); \
  template void multiply_bands(const On&, const Problem<BFloat16, float>&);    \
  template void multiply_bands(const On&, const Problem<float, float>&)
