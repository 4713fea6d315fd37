// Tiles in shared memory. Whatever a tensor's layout, a tile's columns are adjacent, so the arithmetic knows only one.
#pragma once

#include "geomops/core/launch.cuh"
#include "geomops/core/math.h"
#include "geomops/ptx/cp_async.cuh"

namespace geomops::correlation {

constexpr int kSectorBytes = 32;  // the unit in which the L2 cache answers

struct Range {
  int begin, end;

  __device__ bool has(int i) const { return i >= begin && i < end; }
  // Not written with max(): ptxas 13.0 can drop a negation when it merges two of them into one instruction.
  __device__ bool meets(int first, int count) const { return first < end && first + count > begin; }
  __device__ Range from(int origin) const { return {begin - origin, end - origin}; }
};

// The widest accesses that a tensor's layout allows: a number of adjacent bytes along a row, or words along channels.
enum Access : int { kAlongChannels = 0, kTwoBytes = 2, kFourBytes = 4, kEightBytes = 8, kSixteenBytes = 16 };

template <int kBytes>
using Bytes =
    std::conditional_t<kBytes == 16, uint4,
                       std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// N values that move in one instruction.
template <typename T, int N>
struct Vector {
  T values[N];

  __device__ static Vector load(const T* source) {
    const auto bytes = *reinterpret_cast<const Bytes<sizeof(Vector)>*>(source);
    return bit_cast<Vector>(bytes);
  }
  __device__ void store(T* target) const {
    *reinterpret_cast<Bytes<sizeof(Vector)>*>(target) = bit_cast<Bytes<sizeof(Vector)>>(*this);
  }
};

// [plane][row][column], where a plane is a channel or a shift. With planes an odd multiple of 8 elements apart,
// a warp can read across them without bank conflicts.
template <typename T, int kTilePlanes, int kTileRows, int kTileColumns>
struct Tile {
  using Element = T;
  static constexpr int kPlanes = kTilePlanes, kRows = kTileRows, kColumns = kTileColumns;
  static constexpr int kPitch = round_up(kRows * kColumns - 8, 16) + 8;

  alignas(kSectorBytes) T values[kPlanes * kPitch];

  __device__ static int offset(int plane, int row, int column) { return plane * kPitch + row * kColumns + column; }
  __device__ T* at(int plane, int row, int column) { return values + offset(plane, row, column); }
  __device__ const T* at(int plane, int row, int column) const { return values + offset(plane, row, column); }
};

template <typename Memory>
__device__ __forceinline__ Memory& shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<Memory*>(bytes);
}

// Calls fill(stage) and then, once its copies have landed, use(stage), `steps` times each. Filling runs ahead by
// all the other stages. On return the stages are free.
// A block that has a multiprocessor to itself is kStaggered: one warp of each scheduler fills while the other uses.
template <bool kStaggered = false, typename Stage, int kStages, typename Fill, typename Use>
__device__ __forceinline__ void pipeline(Stage (&stages)[kStages], int steps, const Fill& fill, const Use& use) {
  int filling = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
    }
    const int ready = filling + 1 == kStages ? 0 : filling + 1;
#pragma unroll(kStaggered ? 1 : 2)
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == (kStaggered ? threadIdx.x / (4 * kWarpSize) % 2 : 0)) {
        if (step + kStages - 1 < steps) fill(stages[filling]);
        ptx::commit_copies();
      } else if (step >= 0) {
        use(stages[ready]);
      }
    }
    filling = ready;
  }
  __syncthreads();
}

}  // namespace geomops::correlation
