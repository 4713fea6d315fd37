// Picks the weight gradient's engine and tile, from the sizes alone.
#pragma once

#include "geomops/conv/chip.cuh"
#include "geomops/conv/weight_gradient.cuh"

namespace geomops::conv {
namespace detail {

// The formula itself, a thread a partial sum: for float64, and 16-bit types on chips without suitable tensor cores.
template <typename T>
struct PlainWeightGradient {
  WeightGradient<T> problem;
  Regions regions;
  Partials<Wide<T>> partials;

  __device__ void operator()(int64_t item) const {
    const auto& [table, features, grad, input_rows, out] = problem;
    const int64_t line = item / partials.pitch, sheet = line / partials.inputs;
    const int output = item % partials.pitch, input = line % partials.inputs;
    const int tap = sheet % table.taps, region = sheet / table.taps;
    Wide<T> sum = 0;
    for (int position = regions.begin(region), end = regions.begin(region + 1); position < end; ++position) {
      const int row = table.neighbour(tap, position);
      if (row >= 0 && output < out.outputs)
        sum += widen(features(row, input)) * widen(grad(table.row(position), output));
    }
    partials.data[item] = sum;
  }
};

template <typename T>
void plain_weight_gradient(const Cuda& on, const WeightGradient<T>& problem) {
  const int64_t tiles = ceil_div(int64_t{problem.out.inputs} * problem.out.outputs, geomops::detail::kForThreads);
  const Regions regions = choose_regions(on, problem, tiles, 4);
  sum_over_regions(on, problem, regions, [&](const Partials<Wide<T>>& partials) {
    parallel_for(on, regions.count * partials.per_region(), PlainWeightGradient<T>{problem, regions, partials});
  });
}

// The side of the square tile that covers the weights at the least cost, which is its products and its gathers.
inline int best_side(const Weights& shape, std::initializer_list<int> sides, int gather_cost) {
  const auto cost = [&](int side) {
    return int64_t{ceil_div(shape.inputs, side)} * ceil_div(shape.outputs, side) * side * (side + gather_cost);
  };
  return std::min(sides, [&](int a, int b) { return cost(a) < cost(b); });
}

}  // namespace detail

template <typename T>
void weight_gradient(const Cuda& on, const WeightGradient<T>& problem, const Allowance& allowed) {
  const TensorCores cores = tensor_cores(on, allowed);
  if constexpr (sizeof(T) == 8) {
    detail::plain_weight_gradient(on, problem);
  } else if constexpr (sizeof(T) == 2) {
    if (cores == TensorCores::none) return detail::plain_weight_gradient(on, problem);
    const int side = detail::best_side(problem.out, {32, 64, 128}, 256);
    if (side == 32) return weight_gradient_with<TensorOuter<T, 16, 16, 2, 2, 128>, 2, 5>(on, problem);
    if (cores == TensorCores::mma) {
      if (side == 64) return weight_gradient_with<TensorOuter<T, 32, 32, 2, 2, 64>, 4, 3>(on, problem);
      return weight_gradient_with<TensorOuter<T, 64, 32, 2, 4, 32>, 4, 2>(on, problem);
    }
    if (side == 64) return weight_gradient_with<HopperOuter<T, 64, 64, 64>, 4, 3>(on, problem);
    if (round_up(problem.out.outputs, 128) % 256 == 0)
      return weight_gradient_with<HopperOuter<T, 128, 256, 64>, 4, 1>(on, problem);
    weight_gradient_with<HopperOuter<T, 128, 128, 32>, 6, 2>(on, problem);
  } else if (allowed.tf32 && cores != TensorCores::none) {
    const int side = detail::best_side(problem.out, {32, 64, 128}, 128);
    if (side == 32) return weight_gradient_with<TensorOuter<T, 16, 16, 2, 2, 64>, 4, 3>(on, problem);
    if (side == 64) return weight_gradient_with<TensorOuter<T, 32, 32, 2, 2, 32>, 4, 3>(on, problem);
    weight_gradient_with<TensorOuter<T, 64, 32, 2, 4, 32>, 2, 2>(on, problem);
  } else {
    const int side = detail::best_side(problem.out, {32, 64, 96}, 16);
    if (side == 32) return weight_gradient_with<FloatOuter<32, 32, 1, 1, 16>, 3, 14>(on, problem);
    if (side == 64) return weight_gradient_with<FloatOuter<64, 32, 1, 2, 16>, 3, 6>(on, problem);
    weight_gradient_with<FloatOuter<32, 96, 3, 1, 12>, 4, 4>(on, problem);
  }
}

}  // namespace geomops::conv
