// Picks the backward tile. The numbers are rows, columns, channels, own channels, stages and blocks.
#include "backward.cuh"
#include "families.cuh"
#include "fma.cuh"
#include "mma.cuh"

namespace geomops::correlation {
namespace {

using Square = Chunk<9, 1>;

template <typename T, typename V>
void launch_fma(const Cuda& on, const ProductGradients<T, V>& product) {
  const Geometry& g = product.gradients.of[0].geometry;
  const auto run = [&](auto tiling) { launch_bands<FmaBackward<decltype(tiling)>, kTuringSharedBytes>(on, product); };
  switch (family_of(g)) {
    case Family::kLargeDilated:
    case Family::kDilated:
      return run(BackwardTiling<Chunk<11, 2>, 3, 32, 64, 4, 2, 3>{});
    case Family::kFlat:
      return run(BackwardTiling<Chunk<21, 1>, 1, 32, 64, 4, 2, 3>{});
    case Family::kNarrow:
      return run(BackwardTiling<Square, 4, 16, 64, 4, 2, 6>{});
    default:
      if (g.channels <= 32) return run(BackwardTiling<Square, 3, 64, 32, 4, 2, 4>{});
      return run(BackwardTiling<Square, 3, 32, 64, 4, 2, 4>{});
  }
}

template <typename T, typename V>
void launch_mma(const Cuda& on, const ProductGradients<T, V>& product) {
  constexpr int kLine = 128 / sizeof(T);
  const auto run = [&](auto tiling) {
    using Tiling = decltype(tiling);
    if constexpr (kHasTuringTiles<T>) {
      if (is_turing(on)) return launch_bands<MmaBackward<T, TwoStages<Tiling>>, kTuringSharedBytes>(on, product);
    }
    launch_bands<MmaBackward<T, Tiling>, kAmpereSharedBytes>(on, product);
  };
  if constexpr (std::is_same_v<T, V>) {
    switch (family_of(product.gradients.of[0].geometry)) {
      case Family::kLargeDilated:
      case Family::kDilated:
        return run(BackwardTiling<Chunk<21, 2>, 4, kLine, 64, 64, 2, 2>{});
      case Family::kFlat:
        return run(BackwardTiling<Chunk<41, 1>, 1, 64, 64, 64, 2, 2>{});
      case Family::kNarrow:
        return run(BackwardTiling<Square, 4, 16, 64, 64, 3, 8>{});
      default:
        break;
    }
  }
  run(BackwardTiling<Square, 4, 32, 64, 64, sizeof(T) == 2 ? 4 : 2, 4>{});
}

}  // namespace

template <typename T, typename V>
void multiply_bands(const Cuda& on, const ProductGradients<T, V>& product) {
  if constexpr (kHasRegisterTiles<T>) {
    if (is_turing(on) || (std::is_same_v<T, float> && !product.tf32)) return launch_fma(on, product);
  }
  launch_mma(on, product);
}

GEOMOPS_INSTANTIATE_BANDS(Cuda, ProductGradients);

}  // namespace geomops::correlation
