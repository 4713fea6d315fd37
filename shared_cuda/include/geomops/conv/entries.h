// The engine's entry points, which engine.py calls. A package compiles them by including entries_impl.h in one
// source file, and binds them with GEOMOPS_DEF_CONVOLUTION.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/tensor.h"

namespace geomops::conv {

// A table is `neighbours` and `order` (see Table). Their entries are trusted to be in range.
template <typename Backend>
struct Entries {
  static Tensor reverse_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order,
                              int64_t input_rows, const OptionalTensor& input_order);

  // What the kernels on CUDA derive from a table. It is empty on the CPU.
  static Tensor plan_table(const Backend& on, const Tensor& neighbours, const OptionalTensor& order);

  // Makes its own plan if it needs one and has none.
  static Tensor convolve(const Backend& on, const Tensor& features, const Tensor& weight, const OptionalTensor& bias,
                         const Tensor& neighbours, const OptionalTensor& order, const OptionalTensor& plan,
                         bool flipped, bool tf32, int architecture);

  // The result is [taps, inputs, outputs], in float32 if `wide`, and otherwise in the features' type.
  static Tensor weight_gradient(const Backend& on, const Tensor& features, const Tensor& grad, const Tensor& neighbours,
                                const OptionalTensor& order, bool flipped, bool wide, bool tf32, int architecture);
};

}  // namespace geomops::conv

#define GEOMOPS_DEF_CONVOLUTION(module)                                                                               \
  GEOMOPS_DEF(module, ::geomops::conv::Entries, reverse_table, "neighbours", "order", "input_rows", "input_order");   \
  GEOMOPS_DEF(module, ::geomops::conv::Entries, plan_table, "neighbours", "order");                                   \
  GEOMOPS_DEF(module, ::geomops::conv::Entries, convolve, "features", "weight", "bias", "the table", "order", "plan", \
              "flipped", "tf32", "architecture");                                                                     \
  GEOMOPS_DEF(module, ::geomops::conv::Entries, weight_gradient, "features", "grad", "the table", "order", "flipped", \
              "wide", "tf32", "architecture");                                                                        \
  module.def("wants_plan", &::geomops::conv::wants_plan)
