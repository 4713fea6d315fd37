#include "batch_norm.h"

#include <cmath>

#ifdef __CUDACC__
#include "sweep.cuh"
#else
#include "sweep_cpu.h"
#endif

namespace geomops::sparsetensor {
namespace {

// A value for each channel, stored as T or as Wide<T>, or absent.
template <typename T>
class Channels {
  using W = Wide<T>;

 public:
  Channels() = default;
  explicit Channels(W* data, int64_t stride) : data_(data), stride_(stride) {}
  Channels(const Tensor& vector, const char* name, const Tensor& input)
      : data_(vector.data), stride_(vector.strides[0]), narrow_(vector.dtype == input.dtype) {
    require_like(vector, name, narrow_ ? input.dtype : kWideDtype, {input.columns()});
  }
  Channels(const OptionalTensor& vector, const char* name, const Tensor& input)
      : Channels(vector ? Channels(*vector, name, input) : Channels()) {}

  GEOMOPS_HD explicit operator bool() const { return data_ != nullptr; }
  GEOMOPS_HD W get(int channel, W absent = 0) const {
    return !data_ ? absent : narrow_ ? widen(at<T>(channel)) : at<W>(channel);
  }
  GEOMOPS_HD void set(int channel, W value) const {
    if (narrow_) {
      at<T>(channel) = T(value);
    } else {
      at<W>(channel) = value;
    }
  }

  static constexpr Dtype kWideDtype = std::is_same_v<W, double> ? Dtype::float64 : Dtype::float32;

 private:
  template <typename Stored>
  GEOMOPS_HD Stored& at(int channel) const {
    return static_cast<Stored*>(data_)[channel * stride_];
  }

  void* data_ = nullptr;
  int64_t stride_ = 1;
  bool narrow_ = false;
};

// (x - mean) * scale + bias. Subtracting first keeps the digits of a channel whose mean dwarfs its spread.
template <typename T>
struct Affine {
  using W = Wide<T>;
  Channels<T> mean, variance, weight, bias;
  W eps;

  GEOMOPS_HD W inverse_deviation(int channel) const {
    return variance ? 1 / std::sqrt(variance.get(channel) + eps) : 1;
  }
  GEOMOPS_HD W scale(int channel) const { return weight.get(channel, 1) * inverse_deviation(channel); }
  GEOMOPS_HD Pack<W, 3> constants(int channel) const { return {mean.get(channel), scale(channel), bias.get(channel)}; }

  template <int N>
  GEOMOPS_HD static W apply(W x, const Pack<W, N>& constants) {
    return (x - constants[0]) * constants[1] + constants[2];
  }
  // Whether a ReLU of the result gave zero. Backward is given the bias only if that is how to find out.
  template <int N>
  GEOMOPS_HD bool was_cut(W x, const Pack<W, N>& constants) const {
    const bool known = bool(bias), zero = apply(x, constants) <= 0;
    return known & zero;
  }
};

// Inputs: the features and the residual.
template <typename T, typename W = Wide<T>>
struct Normalize : Pass<T, 2, 3> {
  Affine<T> affine;
  bool relu;

  GEOMOPS_HD Pack<W, 3> constants(int channel) const { return affine.constants(channel); }
  GEOMOPS_HD W operator()(const Pack<W, 2>& values, const Pack<W, 3>& constants) const {
    const W result = Affine<T>::apply(values[0], constants) + values[1];
    return (relu & (result < 0)) ? 0 : result;
  }
};

// Welford's count, mean and sum of squared deviations, which do not cancel as sums of squares do.
template <typename T, typename W = Wide<T>>
struct Moments : Pass<T, 1, 1, 3> {
  Channels<T> mean, variance, running_mean, running_variance;
  int64_t* batches;
  W momentum;

  GEOMOPS_HD Pack<W, 1> constants(int) const { return {}; }
  GEOMOPS_HD W operator()(const Pack<W, 1>& values, const Pack<W, 1>&, Pack<W, 3>& sums, W seen) const {
    const W deviation = values[0] - sums[1], mean = sums[1] + deviation * (1 / seen);
    sums = {seen, mean, sums[2] + deviation * (values[0] - mean)};
    return 0;
  }
  GEOMOPS_HD static Pack<W, 3> merge(const Pack<W, 3>& a, const Pack<W, 3>& b) {
    const W count = a[0] + b[0], share = b[0] / (count > 0 ? count : 1), gap = b[1] - a[1];
    return {count, a[1] + gap * share, a[2] + b[2] + (gap * a[0]) * (gap * share)};
  }
  GEOMOPS_HD void finish(int channel, const Pack<W, 3>& sums) const {
    mean.set(channel, sums[1]);
    variance.set(channel, sums[2] / sums[0]);
    running_mean.set(channel, (1 - momentum) * running_mean.get(channel) + momentum * sums[1]);
    running_variance.set(channel, (1 - momentum) * running_variance.get(channel) + momentum * sums[2] / (sums[0] - 1));
    if (channel == 0) ++*batches;
  }
};

// Inputs: the gradient, the features and the result. Sums the gradient from before the ReLU, alone and times the
// centred features, and stores it as the residual's.
template <typename T, typename W = Wide<T>>
struct GradientSums : Pass<T, 3, 3, 2> {
  Affine<T> affine;
  W *grad_weight, *grad_bias;

  GEOMOPS_HD Pack<W, 3> constants(int channel) const { return affine.constants(channel); }
  GEOMOPS_HD W operator()(const Pack<W, 3>& values, const Pack<W, 3>& constants, Pack<W, 2>& sums, W) const {
    const bool zero = values[2] <= 0, stored = bool(this->inputs[2]), cut = affine.was_cut(values[1], constants);
    const W grad = ((stored & zero) | cut) ? 0 : values[0];
    sums = {sums[0] + grad, sums[1] + grad * (values[1] - constants[0])};
    return grad;
  }
  GEOMOPS_HD static Pack<W, 2> merge(const Pack<W, 2>& a, const Pack<W, 2>& b) { return {a[0] + b[0], a[1] + b[1]}; }
  GEOMOPS_HD void finish(int channel, const Pack<W, 2>& sums) const {
    grad_bias[channel] = sums[0];
    grad_weight[channel] = sums[1] * affine.inverse_deviation(channel);
  }
};

// Inputs: the gradient and the features. Takes from the gradient the line that fits it best, unless the statistics
// are frozen, and scales the rest.
template <typename T, typename W = Wide<T>>
struct InputGradient : Pass<T, 2, 5> {
  Affine<T> affine;
  const W *grad_weight, *grad_bias;
  W rows;
  bool frozen;

  GEOMOPS_HD Pack<W, 5> constants(int channel) const {
    const Pack<W, 3> first = affine.constants(channel);
    const W offset = grad_bias[channel] / rows, slope = grad_weight[channel] / rows * affine.inverse_deviation(channel);
    return {first[0], first[1], first[2], offset, slope};
  }
  GEOMOPS_HD W operator()(const Pack<W, 2>& values, const Pack<W, 5>& constants) const {
    const W grad = affine.was_cut(values[1], constants) ? 0 : values[0];
    const W rest = grad - constants[3] - (values[1] - constants[0]) * constants[4];
    return (frozen ? grad : rest) * constants[1];
  }
};

// Checks the features and a matrix that goes with them, and returns the numbers of rows and channels.
std::pair<int, int> checked_sizes(const Tensor& input, const OptionalTensor& other, const char* name, int least_rows) {
  require_axes(input, "input", 2);
  require(input.rows() >= least_rows, "input has shape ", input.shape, ", expected at least ", least_rows, " rows");
  if (other) require_like(*other, name, input.dtype, input.shape);
  return {checked_count(input.rows(), "rows"), checked_count(input.columns(), "channels")};
}

template <typename T>
Channels<T> row_of(const Tensor& statistics, int row) {
  return Channels<T>(statistics.as<Wide<T>>() + row * statistics.strides[0], statistics.strides[1]);
}

}  // namespace

template <typename Backend>
Tensor BatchNorm<Backend>::normalize(const Backend& on, const Tensor& input, const OptionalTensor& residual,
                                     const OptionalTensor& mean, const OptionalTensor& variance,
                                     const OptionalTensor& weight, const OptionalTensor& bias, double eps, bool relu) {
  const std::pair<int, int> sizes = checked_sizes(input, residual, "residual", 0);
  return dispatch_floating(input.dtype, "input", [&](auto type) {
    using T = typename decltype(type)::type;
    const Affine<T> affine{{mean, "running_mean", input},
                           {variance, "running_var", input},
                           {weight, "weight", input},
                           {bias, "bias", input},
                           Wide<T>(eps)};
    Tensor out = empty(on, input.dtype, input.shape);
    const Matrix<const T> x = input.matrix<const T>(), added = matrix_or_null<const T>(residual);
    map_columns(on, sizes.first, RowWidth<T>(sizes.second, x, added, out.matrix<T>()),
                Normalize<T>{{{x, added}, out.matrix<T>()}, affine, relu});
    return out;
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor> BatchNorm<Backend>::batch_norm(const Backend& on, const Tensor& input,
                                                          const OptionalTensor& residual, const Tensor& weight,
                                                          const Tensor& bias, const Tensor& running_mean,
                                                          const Tensor& running_variance, const Tensor& batches,
                                                          double momentum, double eps, bool relu) {
  const std::pair<int, int> sizes = checked_sizes(input, residual, "residual", 2);
  require(batches.dtype == Dtype::int64 && batches.shape.elements() == 1, "num_batches_tracked is ", batches.dtype,
          " of shape ", batches.shape, ", expected one int64");
  return dispatch_floating(input.dtype, "input", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, input.dtype, input.shape);
    Tensor statistics = empty(on, Channels<T>::kWideDtype, {2, sizes.second});
    const Channels<T> mean = row_of<T>(statistics, 0), variance = row_of<T>(statistics, 1);
    const Affine<T> affine{mean, variance, {weight, "weight", input}, {bias, "bias", input}, Wide<T>(eps)};
    const Matrix<const T> x = input.matrix<const T>(), added = matrix_or_null<const T>(residual);
    const Moments<T> moments{{{x}, {}},
                             mean,
                             variance,
                             {running_mean, "running_mean", input},
                             {running_variance, "running_var", input},
                             batches.as<int64_t>(),
                             Wide<T>(momentum)};
    reduce_then_map(on, sizes.first, RowWidth<T>(sizes.second, x, added, out.matrix<T>()), moments,
                    Normalize<T>{{{x, added}, out.matrix<T>()}, affine, relu});
    return std::tuple(std::move(out), std::move(statistics));
  });
}

template <typename Backend>
std::tuple<Tensor, OptionalTensor, Tensor, Tensor> BatchNorm<Backend>::batch_norm_gradients(
    const Backend& on, const Tensor& grad, const Tensor& input, const Tensor& statistics, const Tensor& weight,
    const OptionalTensor& bias, const OptionalTensor& out, double eps, bool frozen) {
  const std::pair<int, int> sizes = checked_sizes(input, out, "out", frozen ? 1 : 2);
  require_like(grad, "grad", input.dtype, input.shape);
  return dispatch_floating(input.dtype, "input", [&](auto type) {
    using T = typename decltype(type)::type;
    using W = Wide<T>;
    require_like(statistics, "statistics", Channels<T>::kWideDtype, {2, sizes.second});
    const Affine<T> affine{
        row_of<T>(statistics, 0), row_of<T>(statistics, 1), {weight, "weight", input}, {bias, "bias", input}, W(eps)};
    Tensor grad_input = empty(on, input.dtype, input.shape);
    OptionalTensor grad_residual = out ? OptionalTensor(empty(on, input.dtype, input.shape)) : std::nullopt;
    Tensor grad_weight = empty(on, statistics.dtype, weight.shape);
    Tensor grad_bias = empty(on, statistics.dtype, weight.shape);

    const Matrix<const T> g = grad.matrix<const T>(), x = input.matrix<const T>(), y = matrix_or_null<const T>(out);
    const Matrix<const T> passed = out ? grad_residual->matrix<const T>() : g;
    const GradientSums<T> sums{
        {{g, x, y}, matrix_or_null<T>(grad_residual)}, affine, grad_weight.as<W>(), grad_bias.as<W>()};
    const InputGradient<T> rest{
        {{passed, x}, grad_input.matrix<T>()}, affine, sums.grad_weight, sums.grad_bias, W(sizes.first), frozen};
    reduce_then_map(on, sizes.first, RowWidth<T>(sizes.second, g, x, y, rest.out), sums, rest);
    return std::tuple(std::move(grad_input), std::move(grad_residual), std::move(grad_weight), std::move(grad_bias));
  });
}

template struct BatchNorm<Backend>;

}  // namespace geomops::sparsetensor
