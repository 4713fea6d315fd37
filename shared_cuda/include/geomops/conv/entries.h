// The engine's entry points, which engine/ops.py calls. A package compiles them by including entries_impl.h in one
// source file, and binds them with bind/table.h and GEOMOPS_DEF_CONVOLUTION.
#pragma once

#include <functional>
#include <utility>

#include "geomops/conv/problem.h"
#include "geomops/core/tensor.h"

namespace geomops::conv {

// A Table that Python holds for many calls. As a tensor it is the entries, which are trusted to be below `input_rows`.
struct HeldTable : Tensor {
  OptionalTensor order;
  int64_t input_rows = 0;
  // The holder's plan of so many groups of taps, which it keeps alive. It may make one, but should first let `patience`
  // calls go without. A call that gets none, or another, makes its own if it must.
  std::function<OptionalTensor(int groups, int patience)> plan_for;
};

// A weight is [taps, inputs, outputs] or, if `outputs_first`, [outputs, the kernel's axes..., inputs]. One of a single
// tap may also be [inputs, outputs].
template <typename Backend>
struct Entries {
  static Tensor reverse_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order,
                              int64_t input_rows, const OptionalTensor& input_order);

  // What the kernels on CUDA derive from a table: see plan.cuh. It is empty on the CPU.
  static Tensor plan_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order, int groups);

  // What such a layer would ask of HeldTable::plan_for, with 0 groups for nothing. `dtype` is a floating Dtype.
  static std::pair<int, int> wanted_plan(const Backend& on, const Tensor& neighbours, int dtype, bool tf32,
                                         int64_t inputs, int64_t outputs, int architecture);

  static Tensor convolve(const Backend& on, const Tensor& features, const Tensor& weight, const OptionalTensor& bias,
                         const HeldTable& table, bool flipped, bool outputs_first, bool tf32, int architecture);

  // relu(norm(convolve(...)) + residual), rounded once. The norm's four vectors come together, or not at all.
  static Tensor convolve_normalize(const Backend& on, const Tensor& features, const Tensor& weight,
                                   const OptionalTensor& bias, const OptionalTensor& mean,
                                   const OptionalTensor& variance, const OptionalTensor& scale,
                                   const OptionalTensor& shift, double eps, const OptionalTensor& residual, bool relu,
                                   const HeldTable& table, bool flipped, bool outputs_first, bool tf32,
                                   int architecture);

  // The result has three axes, and is float32 if `wide`, and otherwise of the features' type.
  static Tensor weight_gradient(const Backend& on, const Tensor& features, const Tensor& grad, bool wide,
                                const HeldTable& table, bool flipped, bool outputs_first, bool tf32, int architecture);

  // The gradients of the features and of the weight, given the table in both directions. `added` is another gradient
  // of the features, contiguous, which the first result includes.
  static std::pair<Tensor, Tensor> both_gradients(const Backend& on, const Tensor& features, const Tensor& weight,
                                                  const Tensor& grad, const OptionalTensor& added,
                                                  const HeldTable& table, bool flipped, const HeldTable& back,
                                                  bool back_flipped, bool outputs_first, bool tf32, int architecture);
};

}  // namespace geomops::conv

#define GEOMOPS_DEF_ENGINE(module, name, ...) GEOMOPS_DEF(module, ::geomops::conv::Entries, name, __VA_ARGS__)

#define GEOMOPS_DEF_CONVOLUTION(module)                                                                               \
  GEOMOPS_DEF_ENGINE(module, reverse_table, "neighbours", "order", "input_rows", "input_order");                      \
  GEOMOPS_DEF_ENGINE(module, plan_table, "neighbours", "order", "groups");                                            \
  GEOMOPS_DEF_ENGINE(module, wanted_plan, "neighbours", "dtype", "tf32", "inputs", "outputs", "architecture");        \
  GEOMOPS_DEF_ENGINE(module, convolve, "features", "weight", "bias", "the table", "flipped", "outputs_first", "tf32", \
                     "architecture");                                                                                 \
  GEOMOPS_DEF_ENGINE(module, convolve_normalize, "features", "weight", "bias", "running_mean", "running_var",         \
                     "the norm's weight", "the norm's bias", "eps", "residual", "relu", "the table", "flipped",       \
                     "outputs_first", "tf32", "architecture");                                                        \
  GEOMOPS_DEF_ENGINE(module, weight_gradient, "features", "grad", "wide", "the table", "flipped", "outputs_first",    \
                     "tf32", "architecture");                                                                         \
  GEOMOPS_DEF_ENGINE(module, both_gradients, "features", "weight", "grad", "added", "the table", "flipped",           \
                     "the table back", "back_flipped", "outputs_first", "tf32", "architecture")
