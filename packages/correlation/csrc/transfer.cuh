// How a block fills tiles from tensors of any strides, and writes tiles back.
#pragma once

#include "tile.cuh"

namespace geomops::correlation {

struct Layout {
  int64_t plane_stride, row_stride, column_stride;
  Access access;
};

// Part of a tensor, in a tile's coordinates. Only elements inside all three ranges exist.
template <typename T>
struct Box {
  const T* origin;
  Range planes, rows, columns;
};

// The largest divisor of `number` that is at most `limit`.
constexpr int divisor_up_to(int number, int limit) {
  return limit <= 1 ? 1 : number % limit == 0 ? limit : divisor_up_to(number, limit - 1);
}

// A walk lays a block's threads out as a brick of kPlanes x kRows x kColumns elements, which steps through a tile.
// In this one, neighbouring lanes take neighbouring runs of kBytes along a row, which are read whole or singly.
template <typename Tile, int kThreads, int kWalkBytes, bool kWalkSingly = false>
struct RowWalk {
  static constexpr bool kSingly = kWalkSingly, kAlongRows = true;
  static constexpr int kBytes = kWalkBytes, kWidth = kBytes / sizeof(typename Tile::Element);
  static constexpr int kLanes = divisor_up_to(Tile::kColumns / kWidth, kThreads), kColumns = kLanes * kWidth;
  static constexpr int kRows = divisor_up_to(Tile::kRows, kThreads / kLanes);
  static constexpr int kPlanes = std::min(Tile::kPlanes, kThreads / (kLanes * kRows)), kBusy = kLanes * kRows * kPlanes;

  __device__ static int3 place(unsigned thread) {
    return make_int3(thread % kLanes * kWidth, thread / kLanes % kRows, thread / (kLanes * kRows));
  }
};

// For channels-last. Eight lanes take one pixel's sector, and a lane with two 16-bit channels takes two pixels.
template <typename Tile, int kThreads>
struct ChannelWalk {
  static constexpr bool kSingly = false, kAlongRows = false;
  static constexpr int kBytes = 4, kWidth = kBytes / sizeof(typename Tile::Element), kColumns = 4 * kWidth;
  static constexpr int kWarps = kThreads / kWarpSize, kRows = divisor_up_to(Tile::kRows, kWarps);
  static constexpr int kSectors = divisor_up_to(Tile::kPlanes / (8 * kWidth), kWarps / kRows);
  static constexpr int kPlanes = 8 * kWidth * kSectors, kBusy = kWarpSize * kRows * kSectors;

  __device__ static int3 place(unsigned thread) {
    const unsigned warp = thread / kWarpSize;
    return make_int3(thread / 8 % 4 * kWidth, warp % kRows, (warp / kRows * 8 + thread % 8) * kWidth);
  }
};

enum class Planes { kChannels, kShifts };

// Fills one tile after another from a box that slides through a tensor. A thread works out its place once, so
// that a copy costs little more than an addition. The box starts at a multiple of kAlignment columns.
// What does not exist becomes zero, except that such rows of channels keep whatever they held. A tile of floats may be
// filled from a 16-bit tensor.
template <typename Source, typename Tile, int kThreads, int kAlignment, Planes kPlanes>
class Loader {
  static constexpr bool kPlanesAreChannels = kPlanes == Planes::kChannels;
  using T = typename Tile::Element;

 public:
  __device__ explicit Loader(const Layout& layout) : layout_(layout) {}

  __device__ __forceinline__ void start(const Box<Source>& box) {
    int3 place;
    with_walk([&](auto walk) { place = walk.place(threadIdx.x); });
    target_ = Tile::offset(place.z, place.y, place.x);
    mine_ = {
        box.origin + place.z * layout_.plane_stride + place.y * layout_.row_stride + place.x * layout_.column_stride,
        box.planes.from(place.z), box.rows.from(place.y), box.columns.from(place.x)};
  }

  __device__ __forceinline__ void load(Tile& tile) const {
    with_walk([&](auto walk) { load<decltype(walk)>(tile); });
  }

  // Moves on to the next tile's worth of planes.
  __device__ void next_planes() {
    mine_.origin += Tile::kPlanes * layout_.plane_stride;
    mine_.planes.end -= Tile::kPlanes;
  }

  // Moves the box by `elements`, and the range of rows that exist by {begin, end}.
  __device__ void slide(int64_t elements, Range rows = {}) {
    mine_.origin += elements;
    mine_.rows.begin += rows.begin, mine_.rows.end += rows.end;
  }

 private:
  template <typename Body>
  __device__ __forceinline__ void with_walk(const Body& body) const {
    constexpr int kWidest = std::min<int>(kSixteenBytes, kAlignment * sizeof(T));
    if (layout_.access >= kWidest / sizeof(T) * sizeof(Source)) return body(RowWalk<Tile, kThreads, kWidest>{});
    if constexpr (kPlanesAreChannels) {
      if (layout_.access == kAlongChannels) return body(ChannelWalk<Tile, kThreads>{});
    }
    if constexpr (sizeof(T) == 2) {
      if (layout_.access == kTwoBytes) return body(RowWalk<Tile, kThreads, 4, true>{});
    }
    body(RowWalk<Tile, kThreads, 4>{});
  }

  template <typename Walk>
  __device__ __forceinline__ void load(Tile& tile) const {
    if (Walk::kBusy < kThreads && threadIdx.x >= Walk::kBusy) return;
    const Source* source = mine_.origin;
#pragma unroll 1
    for (int row = 0; row < Tile::kRows; row += Walk::kRows, source += Walk::kRows * layout_.row_stride) {
      const bool exists = mine_.rows.has(row);
      if (exists || !kPlanesAreChannels) load_row<Walk>(tile.at(0, row, 0) + target_, source, exists);
    }
  }

  template <typename Walk>
  __device__ __forceinline__ void load_row(T* target, const Source* plane_source, bool row_exists) const {
#pragma unroll
    for (int plane = 0; plane < Tile::kPlanes; plane += Walk::kPlanes) {
      // The last brick may overhang the tile.
      if (plane + Walk::kPlanes > Tile::kPlanes && target_ >= (Tile::kPlanes - plane) * Tile::kPitch) break;
      const bool exists = kPlanesAreChannels ? plane < mine_.planes.end : mine_.planes.has(plane) & row_exists;
      const Source* source = plane_source;
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += Walk::kColumns) {
        copy<Walk>(target + Tile::offset(plane, 0, column), source, exists, column);
        source += Walk::kColumns * layout_.column_stride;
      }
      plane_source += Walk::kPlanes * layout_.plane_stride;
    }
  }

  // 16-bit neighbours that are apart in the tensor cannot be copied in the background, and pair up in registers.
  template <typename Walk>
  __device__ __forceinline__ void copy(T* target, const Source* source, bool exists, int column) const {
    if constexpr (sizeof(T) == 2 && (Walk::kSingly || !Walk::kAlongRows)) {
      const auto load = [&](int step) {
        const auto* bytes =
            reinterpret_cast<const Bytes<Walk::kSingly ? 2 : 4>*>(source + step * layout_.column_stride);
        return ptx::load_or_zero(bytes, exists & mine_.columns.has(column + step));
      };
      const uint32_t left = load(0), right = load(1);
      *reinterpret_cast<uint32_t*>(target) = __byte_perm(left, right, 0x5410);
      if (!Walk::kSingly) *reinterpret_cast<uint32_t*>(target + Tile::kPitch) = __byte_perm(left, right, 0x7632);
    } else if constexpr (sizeof(T) == 4) {
      ptx::copy_as_floats<Walk::kWidth>(target, source, exists & mine_.columns.has(column));
    } else {
      ptx::copy_async<Walk::kBytes>(target, source, exists & mine_.columns.has(column));
    }
  }

  const Layout& layout_;
  Box<Source> mine_;  // counted from this thread's first element
  int target_;        // that element's place in the tile
};

// Where one row of a run of planes goes. Only those in `planes` are written, and as zeros if `blank`.
template <typename T>
struct Destination {
  T* first;
  Range planes;
  bool blank;
};

namespace detail {

template <int kBytes, int kRun, int kThreads, typename Tile, typename Locate>
__device__ __forceinline__ void store(const Tile& tile, const Layout& layout, int columns, const Locate& locate) {
  constexpr unsigned kWidth = kBytes / sizeof(typename Tile::Element), kLanes = Tile::kColumns / kWidth;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < Tile::kPlanes / kRun * Tile::kRows * kLanes; item += kThreads) {
    const int column = item % kLanes * kWidth, row = item / kLanes % Tile::kRows, run = item / (kLanes * Tile::kRows);
    if (column >= columns) continue;
    const auto to = locate(run, row);
    auto* target = to.first + (kWidth == 1 ? column * layout.column_stride : column);
#pragma unroll
    for (int k = 0; k < kRun; ++k, target += layout.plane_stride) {
      Bytes<kBytes> bytes{};
      if (!to.blank) bytes = *reinterpret_cast<const Bytes<kBytes>*>(tile.at(run * kRun + k, row, column));
      if (to.planes.has(k)) *reinterpret_cast<Bytes<kBytes>*>(target) = bytes;
    }
  }
}

}  // namespace detail

// Writes a tile's first `columns`. Its planes come in runs of kRun, and locate(run, row) gives their Destination.
template <int kRun, int kThreads, typename Tile, typename Locate>
__device__ __forceinline__ void store(const Tile& tile, const Layout& layout, int columns, const Locate& locate) {
  if (layout.access == kSixteenBytes)
    return detail::store<kSixteenBytes, kRun, kThreads>(tile, layout, columns, locate);
  detail::store<sizeof(typename Tile::Element), kRun, kThreads>(tile, layout, columns, locate);
}

}  // namespace geomops::correlation
