// Picks the weight gradient's engine and tile, from the sizes alone.
#pragma once

#include "geomops/conv/chip.cuh"
#include "geomops/conv/outer_block.cuh"
#include "geomops/conv/outer_floats.cuh"
#include "geomops/conv/outer_halves.cuh"
#include "geomops/conv/weight_gradient.cuh"

namespace geomops::conv {
namespace detail {

// The formula itself, a thread a partial sum: for float64.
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

// The length of the result's contiguous axis.
inline int across(const Weights& shape) { return shape.is_transposed() ? shape.inputs : shape.outputs; }

// The side of the square tile that covers the weights at the least cost, which is its products and its gathers.
inline int best_side(const Weights& shape, std::initializer_list<int> sides, int gather_cost) {
  const auto cost = [&](int side) {
    return int64_t{ceil_div(shape.inputs, side)} * ceil_div(shape.outputs, side) * side * (side + gather_cost);
  };
  return std::min(sides, [&](int a, int b) { return cost(a) < cost(b); });
}

// Small tiles are bound by their gathers, and want many blocks. Large ones want long stages, with few barriers.
template <typename T>
void choose_half_tile(const Cuda& on, const WeightGradient<T>& problem, const Hardware& hardware) {
  using Square32 = OuterBlock<TensorOuter<T, 16, 16, 2, 2, 128>, 2, 5>;
  using Square64 = OuterBlock<TensorOuter<T, 32, 32, 2, 2, 64>, 3, 3>;
  using Square128 = OuterBlock<TensorOuter<T, 64, 64, 2, 2, 64>, 2, 2>;
  using Compact128 = OuterBlock<TensorOuter<T, 64, 32, 2, 4, 32>, 3, 2>;  // eight warps, for where only one block fits
  using Hopper64 = HalvesBlock<T, 64, 64, 128>;
  using Hopper96 = HalvesBlock<T, 128, 96, 64>;
  using Hopper128 = HalvesBlock<T, 128, 128, 64>;
  const int side = best_side(problem.out, {32, 64, 128}, 256);
  if (side == 32) return weight_gradient_with<Square32>(on, problem);
  if constexpr (is_built_for(90)) {
    if (hardware.has_wgmma) {
      if (side == 64) return weight_gradient_with<Hopper64>(on, problem);
      if (prefers_96(across(problem.out))) return weight_gradient_with<Hopper96>(on, problem);
      return weight_gradient_with<Hopper128>(on, problem);
    }
  }
  if (side == 64) return weight_gradient_with<Square64>(on, problem);
  hardware.is_data_centre ? weight_gradient_with<Square128>(on, problem)
                          : weight_gradient_with<Compact128>(on, problem);
}

// As many stages as fit, and short stages fetched further ahead. Only plain TF32 has the registers for 256 outputs.
template <bool kSplits>
void choose_hopper_floats_tile(const Cuda& on, const WeightGradient<float>& problem, int side) {
  using Square64 = FloatsBlock<kSplits, 64, 64, 4, kSplits ? 2 : 3, 2>;
  using Tall96 = FloatsBlock<kSplits, 128, 96, kSplits ? 5 : 6, 1, 1>;
  using Square128 = FloatsBlock<kSplits, 128, 128, kSplits ? 4 : 6, 1, 1>;
  using Wide256 = FloatsBlock<false, 128, 256, 4, 1, 1>;
  const int width = across(problem.out);
  if (side == 64) return weight_gradient_with<Square64>(on, problem);
  if (prefers_96(width)) return weight_gradient_with<Tall96>(on, problem);
  if (!kSplits && round_up(width, 128) % 256 == 0) return weight_gradient_with<Wide256>(on, problem);
  weight_gradient_with<Square128>(on, problem);
}

template <bool kSplits>
void choose_tf32_tile(const Cuda& on, const WeightGradient<float>& problem, const Hardware& hardware) {
  using Square32 = OuterBlock<Tf32Outer<kSplits, 32, 32, 1, 1, 16>, 3, 14>;
  using Square64 = OuterBlock<Tf32Outer<kSplits, 32, 32, 2, 2, 32>, 3, 4>;
  using Square96 = OuterBlock<Tf32Outer<kSplits, 96, 32, 1, 3, 24>, 2, 4>;
  constexpr int kWarpWidth = kSplits ? 32 : 64;  // split operands take twice the registers
  using Square128 = OuterBlock<Tf32Outer<kSplits, 64, kWarpWidth, 2, 128 / kWarpWidth, 32>, 2, 2>;
  const int side = best_side(problem.out, {32, 64, 96, 128}, kSplits ? 48 : 128);
  if (side == 32) return weight_gradient_with<Square32>(on, problem);
  if constexpr (is_built_for(90)) {
    if (hardware.has_wgmma) return choose_hopper_floats_tile<kSplits>(on, problem, side);
  }
  if (side == 64) return weight_gradient_with<Square64>(on, problem);
  side == 96 ? weight_gradient_with<Square96>(on, problem) : weight_gradient_with<Square128>(on, problem);
}

template <typename T>
void choose_register_tile(const Cuda& on, const WeightGradient<T>& problem) {
  using Square32 = OuterBlock<FloatOuter<32, 32, 1, 1, 16>, 3, 14>;
  using Square64 = OuterBlock<FloatOuter<64, 32, 1, 2, 16>, 3, 6>;
  using Square96 = OuterBlock<FloatOuter<32, 96, 3, 1, 12>, 4, 4>;
  const int side = best_side(problem.out, {32, 64, 96}, 16);
  if (side == 32) return weight_gradient_with<Square32>(on, problem);
  side == 64 ? weight_gradient_with<Square64>(on, problem) : weight_gradient_with<Square96>(on, problem);
}

}  // namespace detail

template <typename T>
void weight_gradient(const Cuda& on, const WeightGradient<T>& problem, const Allowance& allowed) {
  constexpr int kLongTable = 512;
  const Hardware hardware(on, allowed.architecture);
  const Arithmetic arithmetic = arithmetic_for<T>(hardware, allowed.tf32, problem.table.rows >= kLongTable);
  if constexpr (kHasRegisterTiles<T>) {
    if (arithmetic == Arithmetic::registers) return detail::choose_register_tile(on, problem);
  }
  if constexpr (sizeof(T) == 8) {
    detail::plain_weight_gradient(on, problem);
  } else if constexpr (sizeof(T) == 4) {
    arithmetic == Arithmetic::split ? detail::choose_tf32_tile<true>(on, problem, hardware)
                                    : detail::choose_tf32_tile<false>(on, problem, hardware);
  } else {
    detail::choose_half_tile(on, problem, hardware);
  }
}

}  // namespace geomops::conv
