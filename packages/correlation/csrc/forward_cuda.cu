// Picks the forward tile. The numbers are rows, columns, vertical shifts, channels, own rows, stages and blocks.
#include "families.cuh"
#include "fma.cuh"
#include "forward.cuh"
#include "mma.cuh"

namespace geomops::correlation {
namespace {

using Square = Chunk<9, 1>;

template <typename T, typename V>
void launch_fma(const Cuda& on, const Product<T, V>& product) {
  const auto run = [&](auto tiling) { launch_bands<FmaForward<decltype(tiling)>, kTuringSharedBytes>(on, product); };
  switch (family_of(product.geometry)) {
    case Family::kLargeDilated:
      if (chip(on).shared_bytes >= kHopperSharedBytes) {
        return launch_bands<FmaForward<ForwardTiling<Chunk<11, 2>, 4, 32, 21, 16, 3, 3, 1>>, kHopperSharedBytes>(
            on, product);
      }
      [[fallthrough]];
    case Family::kDilated:
      return run(ForwardTiling<Chunk<9, 2>, 4, 32, 9, 8, 3, 2, 4>{});
    case Family::kFlat:
      return run(ForwardTiling<Chunk<21, 1>, 8, 32, 1, 8, 1, 2, 4>{});
    case Family::kNarrow:
      return run(ForwardTiling<Square, 4, 16, 9, 16, 1, 2, 4>{});
    default:
      return run(ForwardTiling<Square, 4, 32, 9, 8, 3, 2, 4>{});
  }
}

template <typename T, typename V>
void launch_mma(const Cuda& on, const Product<T, V>& product) {
  constexpr int kSector = kSectorBytes / sizeof(T);
  const auto run = [&](auto tiling) {
    using Tiling = decltype(tiling);
    if constexpr (kHasTuringTiles<T>) {
      if (is_turing(on)) return launch_bands<MmaForward<T, TwoStages<Tiling>>, kTuringSharedBytes>(on, product);
    }
    launch_bands<MmaForward<T, Tiling>, kAmpereSharedBytes>(on, product);
  };
  if constexpr (std::is_same_v<T, V>) {
    switch (family_of(product.geometry)) {
      case Family::kLargeDilated:
        return run(ForwardTiling<Chunk<21, 2>, 2, 32, 7, 2 * kSector, 1, 2, 2>{});
      case Family::kDilated:
        return run(ForwardTiling<Chunk<13, 2>, 2, 32, 9, kSector, 1, 4, 2>{});
      case Family::kFlat:
        return run(ForwardTiling<Chunk<41, 1>, 4, 64, 1, kSector, 4, 3, 2>{});
      case Family::kNarrow:
        return run(ForwardTiling<Square, 4, 16, 9, kSector, 2, 4, 4>{});
      default:
        break;
    }
  }
  return run(ForwardTiling<Square, 4, 32, 9, kSector, 2, 4, 2>{});
}

}  // namespace

template <typename T, typename V>
void multiply_bands(const Cuda& on, const Product<T, V>& product) {
  if constexpr (kHasRegisterTiles<T>) {
    if (is_turing(on) || (std::is_same_v<T, float> && !product.tf32)) return launch_fma(on, product);
  }
  launch_mma(on, product);
}

GEOMOPS_INSTANTIATE_BANDS(Cuda, Product);

}  // namespace geomops::correlation
