// Checks the arguments of entries.h, allocates results, and hands over to the backend's kernels.
#pragma once

#include "geomops/conv/entries.h"
#include "geomops/conv/reverse.h"

#ifdef __CUDACC__
#include "geomops/conv/forward_cuda.cuh"
#include "geomops/conv/weight_gradient_cuda.cuh"
#else
#include "geomops/conv/forward_cpu.h"
#include "geomops/conv/weight_gradient_cpu.h"
#endif

namespace geomops::conv {
namespace detail {

inline const int* dense_ints(const Tensor& tensor, const char* name, const Shape& shape) {
  require_like(tensor, name, Dtype::int32, shape);
  int64_t stride = 1;
  for (int axis = shape.axes - 1; axis >= 0 && shape.elements() > 0; stride *= shape[axis--]) {
    require(shape[axis] == 1 || tensor.strides[axis] == stride, name, " is not contiguous");
  }
  return tensor.as<const int>();
}

inline Table table_of(const Tensor& neighbours, const OptionalTensor& order, bool flipped = false) {
  require_axes(neighbours, "neighbours", 2);
  const int taps = checked_count(neighbours.rows(), "taps"), rows = checked_count(neighbours.columns(), "output rows");
  return {dense_ints(neighbours, "neighbours", neighbours.shape), order ? dense_ints(*order, "order", {rows}) : nullptr,
          taps, rows, flipped};
}

inline void require_floating(const Tensor& tensor, const char* name) {
  dispatch_floating(tensor.dtype, name, [](auto) {});
}

inline Weights weights_of(const Tensor& weight) {
  require_floating(weight, "weight");
  return {weight.data,
          weight.dtype,
          {weight.strides[0], weight.strides[1], weight.strides[2]},
          checked_count(weight.shape[0], "taps"),
          checked_count(weight.shape[1], "input channels"),
          checked_count(weight.shape[2], "output channels")};
}

inline Weights bias_of(const OptionalTensor& bias, int outputs) {
  if (!bias) return {};
  require_floating(*bias, "bias");
  require(bias->shape == Shape{outputs} || bias->shape == Shape{1, outputs}, "bias has shape ", bias->shape,
          ", expected [", outputs, "] or [1, ", outputs, "]");
  return {bias->data, bias->dtype, {0, 0, bias->strides[bias->shape.axes - 1]}, 1, 1, outputs};
}

}  // namespace detail

template <typename Backend>
Tensor Entries<Backend>::reverse_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order,
                                       int64_t input_rows, const OptionalTensor& input_order) {
  const Table table = detail::table_of(neighbours, order);
  const int rows = checked_count(input_rows, "input rows");
  const int* const columns = input_order ? detail::dense_ints(*input_order, "input_order", {rows}) : nullptr;
  Tensor reversed = empty(on, Dtype::int32, {table.taps, rows});
  reverse(on, table, rows, columns, reversed.as<int>());
  return reversed;
}

template <typename Backend>
Tensor Entries<Backend>::plan_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order) {
  [[maybe_unused]] const Table table = detail::table_of(neighbours, order);
#ifdef __CUDACC__
  Tensor plan = empty(on, Dtype::int32, {Plan::size(table)});
  make_plan(on, table, plan.as<int>());
  return plan;
#else
  return empty(on, Dtype::int32, {0});
#endif
}

template <typename Backend>
Tensor Entries<Backend>::convolve(const Backend& on, const Tensor& features, const Tensor& weight,
                                  const OptionalTensor& bias, const Tensor& neighbours, const OptionalTensor& order,
                                  [[maybe_unused]] const OptionalTensor& plan, bool flipped, [[maybe_unused]] bool tf32,
                                  [[maybe_unused]] int architecture) {
  const Table table = detail::table_of(neighbours, order, flipped);
  require_axes(features, "features", 2);
  detail::require_floating(features, "features");
  require(weight.shape.axes == 3 && weight.shape[0] == table.taps && weight.shape[1] == features.columns(),
          "weight has shape ", weight.shape, ", expected [", table.taps, ", ", features.columns(),
          ", outputs]: the table's taps and the features' channels");
  const Weights weights = detail::weights_of(weight), biases = detail::bias_of(bias, weights.outputs);
  const int input_rows = checked_count(features.rows(), "input rows");
  return dispatch_floating(features.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, features.dtype, {table.rows, weights.outputs});
    if (out.shape.elements() == 0) return out;
    const Forward<T> problem{table, features.matrix<const T>(), input_rows, weights, biases, out.matrix<T>()};
#ifdef __CUDACC__
    forward(on, problem, plan ? detail::dense_ints(*plan, "plan", {Plan::size(table)}) : nullptr, {tf32, architecture});
#else
    forward(on, problem);
#endif
    return out;
  });
}

template <typename Backend>
Tensor Entries<Backend>::weight_gradient(const Backend& on, const Tensor& features, const Tensor& grad,
                                         const Tensor& neighbours, const OptionalTensor& order, bool flipped, bool wide,
                                         [[maybe_unused]] bool tf32, [[maybe_unused]] int architecture) {
  const Table table = detail::table_of(neighbours, order, flipped);
  require_axes(features, "features", 2);
  require_like(grad, "grad", features.dtype, {table.rows, grad.columns()});
  const int input_rows = checked_count(features.rows(), "input rows");
  return dispatch_floating(features.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, wide ? Dtype::float32 : features.dtype, {table.taps, features.columns(), grad.columns()});
    if (out.shape.elements() == 0) return out;
    const WeightGradient<T> problem{table, features.matrix<const T>(), grad.matrix<const T>(), input_rows,
                                    detail::weights_of(out)};
#ifdef __CUDACC__
    conv::weight_gradient(on, problem, {tf32, architecture});
#else
    conv::weight_gradient(on, problem);
#endif
    return out;
  });
}

template struct Entries<Backend>;

}  // namespace geomops::conv
