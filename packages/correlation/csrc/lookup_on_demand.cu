// Works out the taps of a look-up as they are needed.
//
// A block takes one patch of 16 x 4 pixels (64 x 1 in 1-D), and each of its warps 4 x 4 of them (16 x 1). Neighbours
// mostly move together, so their windows overlap. A warp groups the pixels whose windows lie close, multiplies all 16
// by every cell in the box around that group's windows, and keeps each pixel's own taps in shared memory. Smooth flow
// makes one group and an edge two. With no order at all each pixel is a group, and reads just its own window.
//
// Operands go from the L1 cache straight to registers. A dot product may take its channels in any order, so a lane's 16
// contiguous bytes serve as its share of two mma operands, and nothing needs rearranging.
#include "lookup/warp.cuh"

namespace geomops::correlation::lookup {
namespace {

constexpr int kWarpPixels = 16, kThreads = Tile::kPixels / kWarpPixels * kWarpSize;
constexpr int kPitch = kTaps * kTaps + 1;  // of a pixel's taps, odd for the banks' sake
constexpr int kStrip = 8;                  // cells in one mma
constexpr int kSlack = 3;                  // how much further apart than its pixels a group's windows may be

constexpr unsigned kWaveTiles = 512;  // about as many blocks as a large chip runs at once

// The most strips that a warp multiplies in one pass over the channels, and the blocks whose registers then fit on a
// multiprocessor. Longer passes split the pixels' own features less often.
template <Arithmetic kArithmetic>
struct Pass {
  static constexpr int kStrips = kArithmetic == Arithmetic::kSplit ? 12 : kArithmetic == Arithmetic::kTensor ? 8 : 4;
  static constexpr int kBlocks = kArithmetic == Arithmetic::kSplit ? 3 : 4;
};

// Some of a warp's pixels, and the cells under their windows, numbered row by row.
template <typename T>
class Group {
 public:
  using W = Wide<T>;
  static constexpr int kPiece = 16 / sizeof(T);

  // Where the products of one pixel go.
  struct Taps {
    W* taps;
    int x, y;  // of its window, from the box's corner
  };

  // `pixel` and `window` are those of the warp's pixel number lane % 16.
  __device__ Group(const Maps<T>& maps, int channels, int image, const Level& level, const Box& box, bool is_member,
                   int pixel, const Window<W>& window, W* taps)
      : maps(maps),
        members(__ballot_sync(kAllLanes, is_member)),
        slabs(channels / maps.first.kSlab),
        area(box.width() * box.height()),
        firsts_(maps.first.at(image, 0, threadIdx.x % 4 * kPiece)),
        corner_(maps.pyramid.at(image, level.cell(box.top, box.left), threadIdx.x % 4 * kPiece)),
        pixel_(max(pixel, 0)),
        width_(box.width()),
        reciprocal_((1 << 16) / width_ + 1),
        gap_(level.width - width_),
        own_{taps, is_member ? window.x - box.left : kFar, window.y - box.top} {}

  // This lane's piece of the first slab, for one of the warp's pixels and for a cell.
  __device__ const T* pixel(int number) const {
    return firsts_ + int64_t{__shfl_sync(kAllLanes, pixel_, number)} * maps.first.cell_stride;
  }
  __device__ const T* cell(int number) const {
    number = min(number, area - 1);
    return corner_ + int64_t{number + row_of(number) * gap_} * maps.pyramid.cell_stride;
  }

  __device__ Taps taps_of(int number) const {
    return {own_.taps + number * kPitch, __shfl_sync(kAllLanes, own_.x, number),
            __shfl_sync(kAllLanes, own_.y, number)};
  }
  __device__ void keep(const Taps& to, int cell, W product) const {
    const int y = row_of(cell), i = cell - y * width_ - to.x, j = y - to.y;
    if (cell < area && unsigned(i) < kTaps && unsigned(j) < kTaps) to.taps[j * kTaps + i] = product * maps.scale;
  }

  const Maps<T>& maps;
  const unsigned members;
  const int slabs, area;

 private:
  // Exact while the area times the width is below 2^16.
  __device__ int row_of(int cell) const { return cell * reciprocal_ >> 16; }

  const T *firsts_, *corner_;
  int pixel_, width_, reciprocal_, gap_;
  Taps own_;
};

template <typename T>
__device__ __forceinline__ auto load_piece(const T* first) {
  return load_global(&vector_at<16 / sizeof(T)>(first));
}

// sums[s] += the products over one slab. `upper` and `lower` are pixels g and g + 8, for lane 4g + t.
template <Arithmetic kArithmetic, typename T, int kStrips, typename Piece>
__device__ __forceinline__ void multiply_slab(float (&sums)[kStrips][4], const Piece& upper, const Piece& lower,
                                              const Piece (&cells)[kStrips]) {
  if constexpr (sizeof(T) == 2) {
    const uint4 a = bit_cast<uint4>(upper), c = bit_cast<uint4>(lower);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const uint4 b = bit_cast<uint4>(cells[s]);
      ptx::mma<T>(sums[s], {a.x, c.x, a.y, c.y}, {b.x, b.y});
      ptx::mma<T>(sums[s], {a.z, c.z, a.w, c.w}, {b.z, b.w});
    }
  } else {
    Tf32Operand<kArithmetic, 4> a[2];
#pragma unroll
    for (int k = 0; k < 4; ++k) a[k / 2].set(k % 2 * 2, upper[k]), a[k / 2].set(k % 2 * 2 + 1, lower[k]);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      Tf32Operand<kArithmetic, 2> b[2];
#pragma unroll
      for (int k = 0; k < 4; ++k) b[k / 2].set(k % 2, cells[s][k]);
      add_product(sums[s], a, b);
    }
  }
}

// The products of the warp's pixels with kStrips strips of cells, from `begin`.
template <Arithmetic kArithmetic, int kStrips, typename T>
__device__ __forceinline__ void multiply_on_tensor_cores(const Group<T>& group, int begin) {
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  const T *upper = group.pixel(g), *lower = group.pixel(g + 8), *cells[kStrips];
#pragma unroll
  for (int s = 0; s < kStrips; ++s) cells[s] = group.cell(begin + s * kStrip + g);
  float sums[kStrips][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < group.slabs; ++slab) {
    const auto a = load_piece(upper), c = load_piece(lower);
    upper += group.maps.first.slab_stride, lower += group.maps.first.slab_stride;
    Vector<T, Group<T>::kPiece> pieces[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) pieces[s] = load_piece(cells[s]), cells[s] += group.maps.pyramid.slab_stride;
    multiply_slab<kArithmetic, T>(sums, a, c, pieces);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto taps = group.taps_of(g + 8 * half);
#pragma unroll
    for (int k = 0; k < 2 * kStrips; ++k) {
      group.keep(taps, begin + k / 2 * kStrip + 2 * t + k % 2, sums[k / 2][2 * half + k % 2]);
    }
  }
}

// The same without tensor cores, for a few pixels at a time. Each lane sums its own channels, and the four lanes of a
// cell add up at the end.
template <int kStrips, typename T>
__device__ __forceinline__ void multiply_in_registers(const Group<T>& group, int begin) {
  using W = Wide<T>;
  constexpr int kPiece = Group<T>::kPiece, kPixels = std::is_same_v<T, float> ? 8 : 4;  // as registers allow
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  for (int first = 0; first < kWarpPixels; first += kPixels) {
    if ((group.members >> first & ((1 << kPixels) - 1)) == 0) continue;
    const T *pixels[kPixels], *cells[kStrips];
#pragma unroll
    for (int p = 0; p < kPixels; ++p) pixels[p] = group.pixel(first + p);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) cells[s] = group.cell(begin + s * kStrip + g);
    W sums[kPixels][kStrips] = {};
#pragma unroll 1
    for (int slab = 0; slab < group.slabs; ++slab) {
      Vector<T, kPiece> pieces[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) pieces[s] = load_piece(cells[s] + slab * group.maps.pyramid.slab_stride);
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        const auto own = load_piece(pixels[p] + slab * group.maps.first.slab_stride);
#pragma unroll
        for (int k = 0; k < kPiece * kStrips; ++k) {
          sums[p][k % kStrips] += widen(own[k / kStrips]) * widen(pieces[k % kStrips][k / kStrips]);
        }
      }
    }
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      const auto taps = group.taps_of(first + p);
      W kept = 0;
      static_assert(kStrips == 4, "lane t keeps strip t");
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        W sum = sums[p][s] + __shfl_xor_sync(kAllLanes, sums[p][s], 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (s == t) kept = sum;
      }
      group.keep(taps, begin + t * kStrip + g, kept);
    }
  }
}

// Cuts the box into passes of about equal length, since a short last one would wait for memory as long as the others.
template <Arithmetic kArithmetic, typename T>
__device__ __forceinline__ void multiply(const Group<T>& group) {
  constexpr int kStrips = Pass<kArithmetic>::kStrips;
  if constexpr (kArithmetic == Arithmetic::kScalar) {
    for (int begin = 0; begin < group.area; begin += kStrips * kStrip) multiply_in_registers<kStrips>(group, begin);
  } else {
    constexpr int kFewer = kStrips * 3 / 4, kFewest = kStrips / 2;
    for (int begin = 0; begin < group.area;) {
      const int strips = ceil_div(group.area - begin, kStrip), passes = ceil_div(strips, kStrips);
      if (strips > passes * kFewer) {
        multiply_on_tensor_cores<kArithmetic, kStrips>(group, begin), begin += kStrips * kStrip;
      } else if (strips > kFewest) {
        multiply_on_tensor_cores<kArithmetic, kFewer>(group, begin), begin += kFewer * kStrip;
      } else {
        multiply_on_tensor_cores<kArithmetic, kFewest>(group, begin), begin += kFewest * kStrip;
      }
    }
  }
}

template <typename T, Arithmetic kArithmetic>
__global__ void __launch_bounds__(kThreads, Pass<kArithmetic>::kBlocks)
    on_demand_kernel(const __grid_constant__ Forward<T> job, const __grid_constant__ Maps<T> maps) {
  using W = Wide<T>;
  extern __shared__ uint4 shared[];
  W* const taps = reinterpret_cast<W*>(shared);
  const Problem& problem = job.problem;
  // Fine levels take longest, so a wave of tiles starts those first. Its features stay in the L2 cache for the others.
  const unsigned patches = problem.patches(), wave = blockIdx.x / patches / kWaveTiles * kWaveTiles;
  const unsigned tiles = min(gridDim.x / patches - wave, kWaveTiles), rest = blockIdx.x - wave * patches;
  const Patch patch = problem.patch(rest / tiles);
  const Level& level = problem.pyramid.levels[patch.level];
  const Tile tile(problem, wave + rest % tiles);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, own = lane % kWarpPixels;

  W* const warp_taps = taps + warp * kWarpPixels * kPitch;
  for (int k = lane; k < kWarpPixels * kPitch * int{sizeof(W)} / 16; k += kWarpSize) {
    reinterpret_cast<uint4*>(warp_taps)[k] = {};
  }
  __syncwarp();
  begin_kernel();

  const int warp_width = Tile::width(problem) / 4;
  const int pixel = tile.pixel(problem, problem.flat ? 16 * warp + own : own / 4 * 16 + 4 * warp + own % 4);
  const Window<W> window =
      pixel < 0 ? Window<W>{} : window_at<W>(problem, job.positions, problem.place(tile.image, pixel), patch);
  const Box box = taps_of(window, patch, level);
  bool waiting = !box.is_empty();
  while (const unsigned rest = __ballot_sync(kAllLanes, waiting)) {
    const int leader = __ffs(rest) - 1;
    const int dx = window.x - __shfl_sync(kAllLanes, window.x, leader);
    const int dy = window.y - __shfl_sync(kAllLanes, window.y, leader);
    const bool joins = waiting && abs(dx) < warp_width + kSlack && abs(dy) < 4 + kSlack;
    multiply<kArithmetic>(Group<T>(maps, problem.channels, tile.image, level, hull_in_warp(joins ? box : no_cells()),
                                   joins, pixel, window, warp_taps));
    waiting &= !joins;
  }
  __syncthreads();

  // Now threads take the tile's pixels row by row, so that the stores fill whole sectors.
  const int number = threadIdx.x % Tile::kPixels, written = tile.pixel(problem, number);
  const int slot = problem.flat ? number : number % 16 / 4 * kWarpPixels + number / 16 * 4 + number % 4;
  if (written < 0) return;
  const Place place = problem.place(tile.image, written);
  const Window<W> blended = window_at<W>(problem, job.positions, place, patch);
  for (int i = threadIdx.x / Tile::kPixels; i < patch.columns; i += kThreads / Tile::kPixels) {
    blend_column(job, patch, place, blended, taps + slot * kPitch, i);
  }
}

}  // namespace

template <typename T>
void multiply_windows(const Cuda& on, const Forward<T>& job, const Maps<T>& maps) {
  const Problem& problem = job.problem;
  const Grid grid{Tile::count(problem) * problem.patches(), kThreads, Tile::kPixels * kPitch * sizeof(Wide<T>)};
  with_arithmetic<T, true>(on, maps.tf32, [&](auto arithmetic) {
    constexpr Arithmetic kA = decltype(arithmetic)::value;
    launch<on_demand_kernel<T, kA>>(on, grid, job, maps);
  });
}

template void multiply_windows(const Cuda&, const Forward<Half>&, const Maps<Half>&);
template void multiply_windows(const Cuda&, const Forward<BFloat16>&, const Maps<BFloat16>&);
template void multiply_windows(const Cuda&, const Forward<float>&, const Maps<float>&);
template void multiply_windows(const Cuda&, const Forward<double>&, const Maps<double>&);

}  // namespace geomops::correlation::lookup
