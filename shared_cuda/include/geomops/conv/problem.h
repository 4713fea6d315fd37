// What the convolution engine computes. It knows no coordinates, only which input row lies under each tap.
#pragma once

#include <cmath>
#include <cstdint>

#include "geomops/core/dtype.h"
#include "geomops/core/view.h"

namespace geomops::conv {

// A column ("position") for each output row. Positions that are close should share inputs, for the caches' sake.
struct Table {
  const int* neighbours;  // [taps][rows]
  const int* order;       // the output row at each position, or null if that is the position itself
  int taps, rows;
  bool flipped;  // the weights apply last to first, which reverses a table that is its own mirror image

  // An input row, or -1.
  GEOMOPS_HD int neighbour(int tap, int position) const { return neighbours[int64_t{tap} * rows + position]; }
  GEOMOPS_HD int row(int position) const { return order ? order[position] : position; }
  GEOMOPS_HD int weight_tap(int tap) const { return flipped ? taps - 1 - tap : tap; }
};

// [taps][inputs][outputs] of any floating type and strides. Kernels repack weights anyway, so a cast or a
// transposition costs nothing here.
struct Weights {
  void* data = nullptr;
  Dtype dtype = Dtype::other;
  int64_t strides[3] = {};
  int taps = 0, inputs = 0, outputs = 0;

  bool is_transposed() const { return strides[1] < strides[2]; }
  Weights transposed() const { return {data, dtype, {strides[0], strides[2], strides[1]}, taps, outputs, inputs}; }

  template <typename T>
  GEOMOPS_HD T get(int tap, int input, int output) const {
    return with_element(tap, input, output, [](auto* element) { return T(static_cast<Wide<T>>(widen(*element))); });
  }

  template <typename Value>
  GEOMOPS_HD void set(int tap, int input, int output, Value value) const {
    with_element(tap, input, output, [=](auto* element) {
      using Element = std::remove_pointer_t<decltype(element)>;
      *element = Element(static_cast<Wide<Element>>(widen(value)));
    });
  }

 private:
  template <typename Use>
  GEOMOPS_HD auto with_element(int tap, int input, int output, const Use& use) const {
    const int64_t at = tap * strides[0] + input * strides[1] + output * strides[2];
    if (dtype == Dtype::float32) return use(static_cast<float*>(data) + at);
    if (dtype == Dtype::float16) return use(static_cast<Half*>(data) + at);
    if (dtype == Dtype::bfloat16) return use(static_cast<BFloat16*>(data) + at);
    return use(static_cast<double*>(data) + at);
  }
};

// What becomes of a sum: relu(norm(sum + bias) + residual), rounded once. Each vector is [1][1][outputs], and has no
// data if it is left out. The norm's four come together.
struct Epilogue {
  Weights bias, mean, variance, weight, shift;
  double eps = 0;
  const void* residual = nullptr;  // contiguous, and like the result
  bool relu = false;

  template <typename W>
  struct Line {
    W slope, offset;
  };

  GEOMOPS_HD bool has_line() const { return bias.data || mean.data; }

  // The bias and the norm of one output, for features of type T.
  template <typename T, typename W = Wide<T>>
  GEOMOPS_HD Line<W> line(int output) const {
    const W added = bias.data ? widen(bias.get<T>(0, 0, output)) : 0;
    if (!mean.data) return {1, added};
    const W slope = weight.get<W>(0, 0, output) / std::sqrt(variance.get<W>(0, 0, output) + W(eps));
    return {slope, (added - mean.get<W>(0, 0, output)) * slope + shift.get<W>(0, 0, output)};
  }

  // The rest, for element `at` of the result. NaN passes a ReLU.
  template <typename T>
  GEOMOPS_HD T finish(Wide<T> value, int64_t at) const {
    if (residual) value += widen(static_cast<const T*>(residual)[at]);
    return T(relu && value < 0 ? 0 : value);
  }
};

// out[row(p)] = the epilogue of the sum over taps k of features[neighbour(k, p)] @ weight[weight_tap(k)].
// On the reversed table, with transposed weights, this is also the gradient of the features.
template <typename T>
struct Forward {
  Table table;
  Matrix<const T> features;
  int input_rows;
  Weights weight;
  Epilogue epilogue;
  Matrix<T> out;  // contiguous
};

// out[weight_tap(k)] = the sum over positions p of the outer product of features[neighbour(k, p)] and grad[row(p)].
template <typename T>
struct WeightGradient {
  Table table;
  Matrix<const T> features, grad;
  int input_rows;
  Weights out;
};

// What a call on CUDA may use.
struct Allowance {
  bool tf32;
  int architecture;  // the newest whose kernels may run, so that one chip can test those of older ones
};

}  // namespace geomops::conv
