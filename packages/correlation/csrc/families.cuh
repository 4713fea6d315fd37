// Which family of tiles suits a call. Any family gives the right answer for any call.
#pragma once

#include "geometry.h"
#include "geomops/core/math.h"

namespace geomops::correlation {

// The shared memory that a block may have: on any chip, on any that has these tensor cores, and on an H100.
constexpr int kTuringSharedBytes = 64 << 10, kAmpereSharedBytes = 99 << 10, kHopperSharedBytes = 227 << 10;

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
