// Checks a call, allocates its results and picks its path.
#include "correlation.h"

#include "band.h"
#include "geomops/core/parallel_for.h"
#include "plain.h"
#include "window.h"

namespace geomops::correlation {
namespace {

// The most pixels that an image, its padding or a patch may span, so that their sums fit in 32 bits.
constexpr int64_t kMaxSpan = int64_t{1} << 28;

Axis checked_axis(int64_t size, const Settings& settings, int which) {
  const char* const side = which == 0 ? "height" : "width";
  const auto setting = [&](int index, const char* name, int least) {
    const int64_t value = settings[2 * index + which];
    require(value >= least && value <= kMaxSpan, name, " is ", value, " along the ", side, ", expected ", least, " to ",
            kMaxSpan);
    return static_cast<int>(value);
  };
  require(size <= kMaxSpan, "the inputs' ", side, " is ", size, ", expected at most ", kMaxSpan);
  Axis axis{static_cast<int>(size),       0,
            setting(0, "kernel_size", 1), setting(1, "patch_size", 1),
            setting(2, "stride", 1),      setting(3, "padding", 0),
            setting(4, "dilation", 1),    setting(5, "dilation_patch", 1)};
  const int64_t reach = int64_t{axis.spacing} * (axis.patch - 1);
  require(reach <= kMaxSpan, "patch_size and dilation_patch span ", reach, " pixels along the ", side,
          ", expected at most ", kMaxSpan);
  const int64_t padded = size + 2 * axis.padding, window = int64_t{axis.dilation} * (axis.kernel - 1) + 1;
  require(window <= padded, "kernel_size and dilation span ", window, " pixels, expected at most the inputs' padded ",
          side, ", ", padded);
  axis.windows = static_cast<int>((padded - window) / axis.stride + 1);
  if (axis.patch == 1) axis.spacing = 1;
  return axis;
}

Geometry checked_geometry(const Tensor& input1, const Tensor& input2, const Settings& settings) {
  require_axes(input1, "input1", 4);
  require(input2.shape == input1.shape, "input2 has shape ", input2.shape, ", expected input1's, ", input1.shape);
  if (input2.dtype != input1.dtype) {
    fail<std::runtime_error>("input2 is ", input2.dtype, ", expected input1's dtype, ", input1.dtype);
  }
  return {checked_count(input1.shape[0], "images"), checked_count(input1.shape[1], "channels"),
          checked_axis(input1.shape[2], settings, 0), checked_axis(input1.shape[3], settings, 1)};
}

Shape result_shape(const Geometry& g) { return {g.batch, g.y.patch, g.x.patch, g.y.windows, g.x.windows}; }

template <typename T>
Image<T> image(const Tensor& tensor) {
  return {tensor.as<T>(), tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

template <typename T>
Volume<T> volume(const Tensor& tensor) {
  const int64_t* strides = tensor.strides;
  return {tensor.as<T>(), strides[0], strides[1], strides[2], strides[3], strides[4]};
}

template <typename T>
Volume<T> pointwise_volume(T* data, const Geometry& g) {
  const int64_t plane = int64_t{g.y.size} * g.x.size;
  return {data, plane * g.x.patch * g.y.patch, plane * g.x.patch, plane, g.x.size, 1};
}

template <typename T>
constexpr bool kHasBands = std::is_same_v<Backend, Cpu> || !std::is_same_v<T, double>;

bool takes_bands(const Geometry& g) {
  // Bands compute every pixel, which is wasteful once the windows hold few of them.
  constexpr double kMostPixelsPerTap = 16;
  const double taps = double(g.y.windows) * g.x.windows * g.y.kernel * g.x.kernel;
  return g.image_elements() > 0 && double(g.y.size) * g.x.size <= kMostPixelsPerTap * taps;
}

template <typename T>
void run_forward(const Backend& on, const Geometry& geometry, Image<const T> input1, Image<const T> input2,
                 const Tensor& output, bool tf32) {
  if constexpr (kHasBands<T>) {
    if (takes_bands(geometry)) {
      if (geometry.is_pointwise()) {
        return multiply_bands(on, Product<T, T>{geometry, input1, input2, volume<T>(output), tf32});
      }
      using V = Wide<T>;
      const Scratch<V> costs(on, geometry.volume_elements());
      multiply_bands(on, Product<T, V>{geometry, input1, input2, pointwise_volume(costs.data(), geometry), tf32});
      return sum_windows<false>(on, geometry, pointwise_volume<const V>(costs.data(), geometry), volume<T>(output));
    }
  }
  parallel_for(on, output.shape.elements(), PlainForward<T>{geometry, input1, input2, output.as<T>()});
}

template <typename T>
void run_backward(const Backend& on, const Gradients<T>& gradients, bool tf32) {
  const Geometry& geometry = gradients.of[0].geometry;
  if constexpr (kHasBands<T>) {
    if (takes_bands(geometry)) {
      const Volume<const T>& grad = gradients.of[0].grad;
      if (geometry.is_pointwise()) return multiply_bands(on, ProductGradients<T, T>{gradients, grad, tf32});
      using V = Wide<T>;
      const Scratch<V> weights(on, geometry.volume_elements());
      sum_windows<true>(on, geometry, grad, pointwise_volume(weights.data(), geometry));
      return multiply_bands(
          on, ProductGradients<T, V>{gradients, pointwise_volume<const V>(weights.data(), geometry), tf32});
    }
  }
  for (int k = 0; k < gradients.count; ++k) parallel_for(on, geometry.image_elements(), gradients.of[k]);
}

}  // namespace

template <typename Backend>
Tensor Correlation<Backend>::forward(const Backend& on, const Tensor& input1, const Tensor& input2,
                                     const Settings& settings, bool tf32) {
  const Geometry geometry = checked_geometry(input1, input2, settings);
  return dispatch_floating(input1.dtype, "input1", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor output = empty(on, input1.dtype, result_shape(geometry));
    run_forward(on, geometry, image<const T>(input1), image<const T>(input2), output, tf32);
    return output;
  });
}

template <typename Backend>
std::pair<Tensor, Tensor> Correlation<Backend>::backward(const Backend& on, const Tensor& grad, const Tensor& input1,
                                                         const Tensor& input2, const Settings& settings, bool want1,
                                                         bool want2, bool tf32) {
  const Geometry geometry = checked_geometry(input1, input2, settings);
  require_like(grad, "grad", input1.dtype, result_shape(geometry));
  return dispatch_floating(input1.dtype, "input1", [&](auto type) {
    using T = typename decltype(type)::type;
    Gradients<T> gradients{};
    const auto add = [&](bool wanted, const Tensor& other, bool mirrored) {
      Tensor result = empty(on, other.dtype, wanted ? other.shape : Shape{0});
      if (wanted) {
        gradients.of[gradients.count++] = {geometry, volume<const T>(grad), image<const T>(other), image<T>(result),
                                           mirrored};
      }
      return result;
    };
    std::pair<Tensor, Tensor> results{add(want1, input2, false), add(want2, input1, true)};
    if (gradients.count > 0) run_backward(on, gradients, tf32);
    return results;
  });
}

template struct Correlation<Backend>;

}  // namespace geomops::correlation
