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

inline Table table_of(const Tensor& neighbours, const OptionalTensor& order, bool flipped = false) {
  require_axes(neighbours, "neighbours", 2);
  const int taps = checked_count(neighbours.rows(), "taps"), rows = checked_count(neighbours.columns(), "output rows");
  return {contiguous_ints(neighbours, "neighbours", neighbours.shape),
          order ? contiguous_ints(*order, "order", {rows}) : nullptr, taps, rows, flipped};
}

inline void require_beside(const OptionalTensor& part, const char* name, const HeldTable& table) {
  if (!part || part->device == table.device) return;
  fail<std::runtime_error>(name, " is on ", part->device, ", expected the same device as the table, ", table.device);
}

// The table, for these features to be gathered by.
inline Table table_over(const Tensor& features, const HeldTable& table, bool flipped) {
  require(features.shape.axes == 2 && features.rows() == table.input_rows, "features has shape ", features.shape,
          ", expected [", table.input_rows, ", channels]");
  require_beside(table.order, "order", table);
  return table_of(table, table.order, flipped);
}

inline void require_floating(const Tensor& tensor, const char* name) {
  dispatch_floating(tensor.dtype, name, [](auto) {});
}

inline Weights weights_of(const Tensor& weight, bool outputs_first) {
  require_floating(weight, "weight");
  const Shape& shape = weight.shape;
  const int last = shape.axes - 1;
  require(outputs_first ? last >= 2 : last == 1 || last == 2, "weight has shape ", shape, ", expected 3 axes");
  const int input_axis = outputs_first ? last : last - 1, output_axis = outputs_first ? 0 : last;
  int64_t taps = last == 1 ? 1 : shape[0], tap_stride = weight.strides[0];
  if (outputs_first) {
    taps = 1;
    for (int axis = last - 1; axis > 0; taps *= shape[axis--]) {
      if (taps == 1) tap_stride = weight.strides[axis];
      require(shape[axis] == 1 || weight.strides[axis] == taps * tap_stride, "the kernel's axes cannot be read as one");
    }
  }
  return {weight.data,
          weight.dtype,
          {tap_stride, weight.strides[input_axis], weight.strides[output_axis]},
          checked_count(taps, "taps"),
          checked_count(shape[input_axis], "input channels"),
          checked_count(shape[output_axis], "output channels")};
}

inline Weights vector_of(const OptionalTensor& vector, const char* name, int outputs) {
  if (!vector) return {};
  require_floating(*vector, name);
  require(vector->shape == Shape{outputs} || vector->shape == Shape{1, outputs}, name, " has shape ", vector->shape,
          ", expected [", outputs, "] or [1, ", outputs, "]");
  return {vector->data, vector->dtype, {0, 0, vector->strides[vector->shape.axes - 1]}, 1, 1, outputs};
}

#ifdef __CUDACC__
// A plan's size tells how many groups it has.
inline Plans plans_of(const HeldTable& held, const Method& method) {
  const OptionalTensor plan = method.groups > 0 ? held.plan_for(method.groups, method.patience) : std::nullopt;
  if (!plan) return {};
  require_beside(plan, "plan", held);
  const auto size = [&](int groups) { return Plan::size(held.rows(), held.columns(), groups); };
  const int groups = plan->rows() == size(1) ? 1 : 2;
  return {contiguous_ints(*plan, "plan", {size(groups)}), groups};
}
#endif

template <typename Backend>
Tensor convolve(const Backend& on, const HeldTable& held, bool flipped, const Tensor& features, const Weights& weights,
                const Epilogue& epilogue, [[maybe_unused]] const Allowance& allowed) {
  const Table table = table_over(features, held, flipped);
  require(weights.taps == table.taps && weights.inputs == features.columns(), "weight has ", weights.taps, " taps and ",
          weights.inputs, " inputs, expected the table's ", table.taps, " and the features' ", features.columns());
  const int input_rows = checked_count(features.rows(), "input rows");
  return dispatch_floating(features.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, features.dtype, {table.rows, weights.outputs});
    if (out.shape.elements() == 0) return out;
    const Forward<T> problem{table, features.matrix<const T>(), input_rows, weights, epilogue, out.matrix<T>()};
#ifdef __CUDACC__
    const Hardware hardware(on, allowed.architecture);
    const Method method =
        method_for<T>(hardware, allowed.tf32, table.rows, table.taps, weights.inputs, weights.outputs);
    forward(on, problem, hardware, method, plans_of(held, method));
#else
    forward(on, problem);
#endif
    return out;
  });
}

template <typename Backend>
Tensor weight_gradient(const Backend& on, const Table& table, const Tensor& features, const Tensor& grad,
                       const Shape& shape, bool wide, bool outputs_first, [[maybe_unused]] const Allowance& allowed) {
  require_like(grad, "grad", features.dtype, {table.rows, grad.columns()});
  const int input_rows = checked_count(features.rows(), "input rows");
  return dispatch_floating(features.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, wide ? Dtype::float32 : features.dtype, shape);
    if (shape.elements() == 0) return out;
    const WeightGradient<T> problem{table, features.matrix<const T>(), grad.matrix<const T>(), input_rows,
                                    weights_of(out, outputs_first)};
#ifdef __CUDACC__
    conv::weight_gradient(on, problem, allowed);
#else
    conv::weight_gradient(on, problem);
#endif
    return out;
  });
}

}  // namespace detail

template <typename Backend>
Tensor Entries<Backend>::reverse_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order,
                                       int64_t input_rows, const OptionalTensor& input_order) {
  const Table table = detail::table_of(neighbours, order);
  const int rows = checked_count(input_rows, "input rows");
  const int* const columns = input_order ? contiguous_ints(*input_order, "input_order", {rows}) : nullptr;
  Tensor reversed = empty(on, Dtype::int32, {table.taps, rows});
  reverse(on, table, rows, columns, reversed.as<int>());
  return reversed;
}

template <typename Backend>
Tensor Entries<Backend>::plan_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order,
                                    int groups) {
  [[maybe_unused]] const Table table = detail::table_of(neighbours, order);
  require(groups == 1 || groups == 2, "groups is ", groups, ", expected 1 or 2");
#ifdef __CUDACC__
  Tensor plan = empty(on, Dtype::int32, {Plan::size(table.taps, table.rows, groups)});
  make_plan(on, table, groups, plan.as<int>());
  return plan;
#else
  return empty(on, Dtype::int32, {0});
#endif
}

template <typename Backend>
std::pair<int, int> Entries<Backend>::wanted_plan(const Backend& on, const Tensor& neighbours, int dtype, bool tf32,
                                                  int64_t inputs, int64_t outputs, int architecture) {
#ifdef __CUDACC__
  return dispatch_floating(Dtype(dtype), "features", [&](auto type) {
    const Method method = method_for<typename decltype(type)::type>(
        Hardware(on, architecture), tf32, neighbours.columns(), neighbours.rows(), inputs, outputs);
    return std::pair(method.groups, method.patience);
  });
#else
  return {0, 0};
#endif
}

template <typename Backend>
Tensor Entries<Backend>::convolve(const Backend& on, const Tensor& features, const Tensor& weight,
                                  const OptionalTensor& bias, const HeldTable& table, bool flipped, bool outputs_first,
                                  bool tf32, int architecture) {
  return convolve_normalize(on, features, weight, bias, {}, {}, {}, {}, 0, {}, false, table, flipped, outputs_first,
                            tf32, architecture);
}

template <typename Backend>
Tensor Entries<Backend>::convolve_normalize(const Backend& on, const Tensor& features, const Tensor& weight,
                                            const OptionalTensor& bias, const OptionalTensor& mean,
                                            const OptionalTensor& variance, const OptionalTensor& scale,
                                            const OptionalTensor& shift, double eps, const OptionalTensor& residual,
                                            bool relu, const HeldTable& table, bool flipped, bool outputs_first,
                                            bool tf32, int architecture) {
  detail::require_floating(features, "features");
  const Weights weights = detail::weights_of(weight, outputs_first);
  const auto vector = [&](const OptionalTensor& values, const char* name) {
    return detail::vector_of(values, name, weights.outputs);
  };
  require(mean ? variance && scale && shift : !variance && !scale && !shift, "got only some of a norm's four vectors");
  if (residual) require_contiguous(*residual, "residual", features.dtype, {table.columns(), weights.outputs});
  const Epilogue epilogue{vector(bias, "bias"),
                          vector(mean, "running_mean"),
                          vector(variance, "running_var"),
                          vector(scale, "the norm's weight"),
                          vector(shift, "the norm's bias"),
                          eps,
                          residual ? residual->data : nullptr,
                          relu};
  return detail::convolve(on, table, flipped, features, weights, epilogue, {tf32, architecture});
}

template <typename Backend>
Tensor Entries<Backend>::weight_gradient(const Backend& on, const Tensor& features, const Tensor& grad, bool wide,
                                         const HeldTable& held, bool flipped, bool outputs_first, bool tf32,
                                         int architecture) {
  const Table table = detail::table_over(features, held, flipped);
  const Shape shape = outputs_first ? Shape{grad.columns(), table.taps, features.columns()}
                                    : Shape{table.taps, features.columns(), grad.columns()};
  return detail::weight_gradient(on, table, features, grad, shape, wide, outputs_first, {tf32, architecture});
}

template <typename Backend>
std::pair<Tensor, Tensor> Entries<Backend>::both_gradients(const Backend& on, const Tensor& features,
                                                           const Tensor& weight, const Tensor& grad,
                                                           const OptionalTensor& added, const HeldTable& held,
                                                           bool flipped, const HeldTable& back, bool back_flipped,
                                                           bool outputs_first, bool tf32, int architecture) {
  const Table table = detail::table_over(features, held, flipped);
  const Weights weights = detail::weights_of(weight, outputs_first);
  require(back.rows() == table.taps, "the table back has ", back.rows(), " taps, expected ", table.taps);
  require_like(features, "features", grad.dtype, {back.columns(), weights.inputs});
  require_like(grad, "grad", features.dtype, {table.rows, weights.outputs});
  if (added) require_contiguous(*added, "added", features.dtype, features.shape);
  Epilogue epilogue;
  epilogue.residual = added ? added->data : nullptr;
  const Allowance allowed{tf32, architecture};
  const bool wide = weight.dtype == Dtype::float32;
  // This one first, so that its partial sums are freed before the other's result is allocated.
  Tensor by_weight = detail::weight_gradient(on, table, features, grad, weight.shape, wide, outputs_first, allowed);
  return {detail::convolve(on, back, back_flipped, grad, weights.transposed(), epilogue, allowed),
          std::move(by_weight)};
}

template struct Entries<Backend>;

}  // namespace geomops::conv
