// Picks the forward kernel and its tile, from the sizes alone.
#pragma once

#include "geomops/conv/chip.cuh"
#include "geomops/conv/forward_direct.cuh"
#include "geomops/conv/forward_hopper.cuh"
#include "geomops/conv/forward_tiled.cuh"

namespace geomops::conv {
namespace detail {

// The formula itself, a thread an output: for float64, and for 16-bit types on chips without suitable tensor cores.
template <typename T>
struct PlainForward {
  Forward<T> problem;

  __device__ void operator()(int64_t item) const {
    const auto& [table, features, input_rows, weight, bias, out] = problem;
    const int position = item / weight.outputs, output = item % weight.outputs;
    Wide<T> sum = 0;
    for (int tap = 0; tap < table.taps; ++tap) {
      const int row = table.neighbour(tap, position);
      for (int input = 0; row >= 0 && input < weight.inputs; ++input) {
        sum += widen(features(row, input)) * widen(weight.template get<T>(table.weight_tap(tap), input, output));
      }
    }
    out(table.row(position), output) = T(bias.data ? sum + widen(bias.template get<T>(0, 0, output)) : sum);
  }
};

// Wide tiles gather each row once, and tall ones fetch the weights less often, as long as there are enough to go round.
template <typename T>
void choose_hopper_tile(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plan& plan) {
  const int rows = problem.table.rows, outputs = problem.weight.outputs;
  const auto tiles = [&](int bands, int width) {
    return int64_t{ceil_div(rows, bands * kBand)} * ceil_div(outputs, width);
  };
  const auto fits = [&](int width) { return round_up(outputs, width) - outputs < kColumnGroup; };
  const int enough = chip(on).multiprocessors;
  if (tiles(2, 64) <= 2 * enough) return forward_hopper<2, 64, 8>(on, problem, features, plan);
  if (tiles(2, 128) <= 2 * enough && outputs > 64) return forward_hopper<2, 128, 8>(on, problem, features, plan);
  if (outputs <= 64) return forward_hopper<4, 64, 8>(on, problem, features, plan);
  if (fits(256)) return forward_hopper<2, 256, 3>(on, problem, features, plan);
  if (round_up(outputs, 96) < round_up(outputs, 128)) return forward_hopper<4, 96, 4>(on, problem, features, plan);
  if (tiles(2, 128) <= 4 * enough) return forward_hopper<2, 128, 8>(on, problem, features, plan);
  forward_hopper<4, 128, 3>(on, problem, features, plan);
}

}  // namespace detail

// `planned` is from make_plan(), or null.
template <typename T>
void forward(const Cuda& on, const Forward<T>& problem, const int* planned, const Allowance& allowed) {
  const auto& [table, matrix, input_rows, weight, bias, out] = problem;
  const TensorCores cores = tensor_cores(on, allowed);
  const bool has_terms = table.taps > 0 && weight.inputs > 0;
  if (sizeof(T) == 8 || (sizeof(T) == 2 && cores == TensorCores::none) || !has_terms) {
    return parallel_for(on, int64_t{table.rows} * weight.outputs, detail::PlainForward<T>{problem});
  }
  if constexpr (sizeof(T) < 8) {
    const AlignedRows features(on, matrix, input_rows, weight.inputs);
    if constexpr (sizeof(T) == 2) {
      if (is_narrow(sizeof(T), table.rows, table.taps, weight.inputs, weight.outputs)) {
        return forward_direct(on, problem, features, planned);
      }
    }
    const Scratch<int> own_plan(on, planned ? 0 : Plan::size(table));
    if (!planned) make_plan(on, table, own_plan.data());
    const Plan plan(table, planned ? planned : own_plan.data());
    if constexpr (sizeof(T) == 2) {
      if (cores == TensorCores::wgmma) return detail::choose_hopper_tile(on, problem, features, plan);
    } else if (!allowed.tf32 || cores == TensorCores::none) {
      return forward_tiled<FloatProduct>(on, problem, features, plan);
    }
    forward_tiled<TensorProduct<T>>(on, problem, features, plan);
  }
}

}  // namespace geomops::conv
