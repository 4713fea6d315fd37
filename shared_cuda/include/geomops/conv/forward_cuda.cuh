// Picks the forward kernel and its tile, from the sizes alone.
#pragma once

#include "geomops/conv/chip.cuh"
#include "geomops/conv/forward_direct.cuh"
#include "geomops/conv/forward_hopper.cuh"
#include "geomops/conv/forward_tiled.cuh"
#include "geomops/conv/forward_wide.cuh"

namespace geomops::conv {
namespace detail {

// The formula itself, a thread an output: for float64.
template <typename T>
struct PlainForward {
  Forward<T> problem;

  __device__ void operator()(int64_t item) const {
    const auto& [table, features, input_rows, weight, epilogue, out] = problem;
    const int position = item / weight.outputs, output = item % weight.outputs;
    Wide<T> sum = 0;
    for (int tap = 0; tap < table.taps; ++tap) {
      const int row = table.neighbour(tap, position);
      for (int input = 0; row >= 0 && input < weight.inputs; ++input) {
        sum += widen(features(row, input)) * widen(weight.template get<T>(table.weight_tap(tap), input, output));
      }
    }
    const auto line = epilogue.template line<T>(output);
    const int64_t at = int64_t{table.row(position)} * weight.outputs + output;
    out.data[at] = epilogue.template finish<T>(sum * line.slope + line.offset, at);
  }
};

template <typename T>
struct Call {
  const Cuda& on;
  const Forward<T>& problem;
  const Rows& features;
  const Plans& plans;
  const Hardware& hardware;

  int outputs() const { return problem.weight.outputs; }
  // How many rounds of the chip's multiprocessors such tiles would make, rounded up.
  int64_t rounds(int bands, int width) const {
    const int64_t tiles = int64_t{ceil_div(problem.table.rows, bands * kBand)} * ceil_div(outputs(), width);
    return ceil_div(tiles, hardware.multiprocessors);
  }
  bool fills(int width) const { return round_up(outputs(), width) - outputs() < kColumnGroup; }
  // A smaller layer does better with its taps split over the chip.
  bool suits_hopper_floats() const { return hardware.has_wgmma && rounds(2, 128) > 1; }

  template <typename Tile>
  void wide() const {
    forward_wide<Tile>(on, problem, features, plans);
  }
  template <typename Product, typename Tile>
  void hopper() const {
    if constexpr (is_built_for(90)) forward_hopper<Product, Tile>(on, problem, features, plans);
  }
  template <typename Product, typename Tile>
  void tiled() const {
    forward_tiled<Product, Tile>(on, problem, features, plans);
  }
};

// Wide tiles gather each row once, and tall ones fetch the weights less often, as long as there are enough to go round.
template <typename Product, typename T>
void choose_hopper_tile(const Call<T>& call) {
  using Tiny = HopperTile<1, 64, 4>;
  using Small = HopperTile<2, 64, 8>;
  using Square = HopperTile<2, 128, 8>;
  using Tall64 = HopperTile<4, 64, 8>;
  using Tall96 = HopperTile<4, 96, 4>;
  using Tall128 = HopperTile<4, 128, 3>;
  using Wide256 = HopperTile<2, 256, 3>;
  if constexpr (sizeof(T) == 2) {
    // A layer that leaves most of the chip idle waits for the bytes that one multiprocessor can fetch.
    if (call.rounds(1, 64) <= 1) return call.template hopper<Product, Tiny>();
  }
  if (call.rounds(2, 64) <= 2) return call.template hopper<Product, Small>();
  if (call.outputs() <= 64) return call.template hopper<Product, Tall64>();
  if (call.rounds(2, 128) <= 2) return call.template hopper<Product, Square>();
  if (call.fills(256)) return call.template hopper<Product, Wide256>();
  if (prefers_96(call.outputs())) return call.template hopper<Product, Tall96>();
  if (call.rounds(2, 128) <= 4) return call.template hopper<Product, Square>();
  call.template hopper<Product, Tall128>();
}

// Four warps, in as many blocks as the registers allow, and stages that keep three blocks within 99 KiB.
using TensorBand = BandTile<4, 4, 4>;
using FloatBand = BandTile<4, 3, 3>;

// Consumer chips are bound by their tensor cores, where a single band wastes least. The others outrun their L2 cache.
template <typename T>
void choose_mma_tile(const Call<T>& call) {
  using Wide64 = WideTile<2, 1, 1, 4>;
  using Wide128 = WideTile<2, 2, 2, 3>;
  using Shallow128 = WideTile<2, 2, 2, 2>;  // so that two blocks fit on an A100
  if constexpr (sizeof(T) == 2) {
    if (call.hardware.is_data_centre && call.rounds(2, 128) > 1 && call.fills(64)) {
      if (!call.fills(128) || call.features.granules % Wide128::kDepth != 0) return call.template wide<Wide64>();
      return call.hardware.is_a100 ? call.template wide<Shallow128>() : call.template wide<Wide128>();
    }
  }
  call.template tiled<TensorProduct<T>, TensorBand>();
}

// Split products need a second set of sums, so their tiles are half the size.
template <typename = void>
void choose_split_tile(const Call<float>& call) {
  using Tall32 = HopperTile<4, 32, 7>;
  using Tall64 = HopperTile<4, 64, 3>;
  using Wide96 = HopperTile<2, 96, 3>;
  using Wide128 = HopperTile<2, 128, 3>;
  if (!call.suits_hopper_floats()) return call.tiled<SplitProduct, FloatBand>();
  if (call.outputs() <= 32) return call.hopper<SplitStage, Tall32>();
  if (call.outputs() <= 64) return call.hopper<SplitStage, Tall64>();
  if (prefers_96(call.outputs())) return call.hopper<SplitStage, Wide96>();
  call.hopper<SplitStage, Wide128>();
}

}  // namespace detail

// What a layer runs on, and the plan that it wants.
struct Method {
  Arithmetic arithmetic;
  bool is_direct;
  int groups;    // of taps in the plan, or 0 for none
  int patience;  // the calls that are better made before a plan is kept
};

template <typename T>
Method method_for(const Hardware& hardware, bool tf32, int64_t rows, int64_t taps, int64_t inputs, int64_t outputs) {
  constexpr int64_t kManyRows = 100'000, kManyTaps = 16;
  const Arithmetic arithmetic = arithmetic_for<T>(hardware, tf32, inputs >= 16);
  if (arithmetic == Arithmetic::plain || taps == 0 || inputs == 0) return {Arithmetic::plain, false, 0, 0};
  const bool is_16_bit = sizeof(T) == 2 && arithmetic == Arithmetic::tensor;
  // For a large narrow layer, a plan costs what it saves in three calls.
  if (is_16_bit && is_narrow(rows, taps, inputs, outputs))
    return {arithmetic, true, inputs > 16 && rows > kManyRows, 3};
  // A second pass repays its trip through memory where products take longest. With wgmma, so it does in a smaller layer
  // that fills the chip, and whose products outweigh a second plan.
  constexpr double kManyProducts = 1.5e9;  // for each tap
  const bool is_slow = !is_16_bit && inputs > (arithmetic != Arithmetic::tensor ? 16 : hardware.has_wgmma ? 192 : 96);
  const double products = double(rows) * inputs * outputs * (arithmetic == Arithmetic::split ? 3 : 1);
  const bool is_heavy =
      hardware.has_wgmma && rows * outputs > 128 * 128 * hardware.multiprocessors && products > kManyProducts;
  const bool has_two_groups = is_slow && taps >= kManyTaps && (rows > kManyRows || is_heavy);
  // A wide kernel on a few inputs starts a network, and is alone on its table. Its plan is too large to keep unasked.
  const bool is_stem = taps > 2 * kManyTaps && inputs <= 16;
  return {arithmetic, false, has_two_groups ? 2 : 1, is_stem};
}

// Makes its own plans unless those `given` are the ones that it wants.
template <typename T>
void forward(const Cuda& on, const Forward<T>& problem, const Hardware& hardware, const Method& method,
             const Plans& given) {
  const auto& [table, matrix, input_rows, weight, epilogue, out] = problem;
  if (method.arithmetic == Arithmetic::plain) {
    return parallel_for(on, int64_t{table.rows} * weight.outputs, detail::PlainForward<T>{problem});
  }
  if constexpr (sizeof(T) < 8) {
    const AlignedRows features(on, matrix, input_rows, weight.inputs);
    if constexpr (sizeof(T) == 2) {
      if (method.is_direct) return forward_direct(on, problem, features, given.groups == 1 ? given.entries : nullptr);
    }
    const bool is_planned = given.groups == method.groups;
    const Scratch<int> own(on, is_planned ? 0 : Plan::size(table.taps, table.rows, method.groups));
    if (!is_planned) make_plan(on, table, method.groups, own.data());
    const Plans plans{is_planned ? given.entries : own.data(), method.groups};
    const detail::Call<T> call{on, problem, features, plans, hardware};
    if constexpr (kHasRegisterTiles<T>) {
      if (method.arithmetic == Arithmetic::registers) return call.template tiled<FloatProduct<T>, detail::FloatBand>();
    }
    if constexpr (sizeof(T) == 4) {
      if (method.arithmetic == Arithmetic::split) return detail::choose_split_tile(call);
      if (call.suits_hopper_floats()) return detail::choose_hopper_tile<Tf32Stage>(call);
    } else if (hardware.has_wgmma) {
      return detail::choose_hopper_tile<HalfStage<T>>(call);
    }
    detail::choose_mma_tile(call);
  }
}

}  // namespace geomops::conv
