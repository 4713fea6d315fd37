// Which family of tiles suits a call. Any family gives the right answer for any call.
#pragma once

#include "geometry.h"
#include "geomops/core/half.h"
#include "geomops/core/launch.cuh"

namespace geomops::correlation {

// The shared memory that a block may have: on any chip, from sm_80 on, and on an H100.
constexpr int kTuringSharedBytes = 64 << 10, kAmpereSharedBytes = 99 << 10, kHopperSharedBytes = 227 << 10;

// sm_75 has tensor cores for float16 alone, and no copies in the background for more than two stages to hide.
inline bool is_turing(const Cuda& on) { return is_built_for(75) && chip(on).compiled_for < 80; }

template <typename Tiling>
struct TwoStages : Tiling {
  static constexpr int kStages = 2;
};

template <typename T>
constexpr bool kHasTuringTiles = is_built_for(75) && std::is_same_v<T, Half>;
template <typename T>
constexpr bool kHasRegisterTiles = std::is_same_v<T, float> || (is_built_for(75) && std::is_same_v<T, BFloat16>);

enum class Family {
  kSquare,        // 9 x 9 shifts at a time
  kNarrow,        // the same for images of up to 16 columns
  kFlat,          // one row of shifts, as in stereo
  kDilated,       // every other column, which keeps loads and stores whole when dilation_patch is 2
  kLargeDilated,  // the same for larger patches, such as FlowNetC's 21 x 21
};

inline Family family_of(const Geometry& g) {
  if (g.y.patch == 1) return Family::kFlat;
  if (g.x.spacing % 2 == 0) return g.x.patch > 9 && g.y.patch > 9 ? Family::kLargeDilated : Family::kDilated;
  return ceil_div(g.x.size, g.x.spacing) <= 16 ? Family::kNarrow : Family::kSquare;
}

}  // namespace geomops::correlation
