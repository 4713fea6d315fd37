// Samples a stored volume. A block takes 32 pixels. While it reads, neighbouring lanes take neighbouring taps, and
// while it writes, neighbouring pixels, so both are as contiguous as they can be. Taps cross in shared memory.
#include "geomops/core/launch.cuh"
#include "lookup/window.h"

namespace geomops::correlation::lookup {
namespace {

// A thread reads one column of taps in each round. More rounds would spread the cost of working out a window further,
// but leave too few threads to keep the memory busy.
constexpr int kRounds = 2, kWarps = kTaps / kRounds, kThreads = kWarps * kWarpSize;
constexpr int kBlocks = 6;  // on a multiprocessor, at least, which leaves registers to have all loads under way at once

// What a thread knows of the pixel that it will write, number `lane` of the block's.
template <typename W>
struct OwnPixel {
  Patch patch;
  Place first, place;
  bool exists;
  Window<W> window;

  // The blocks of one run of pixels take the first `patches` patches.
  __device__ OwnPixel(const Problem& problem, const Positions& positions, unsigned patches) {
    const unsigned runs = ceil_div(problem.plane, kWarpSize), run = blockIdx.x / patches;
    patch = problem.patch(blockIdx.x % patches);
    first = {int(run / runs), int(run % runs * kWarpSize)};
    place = {first.n, first.index + int(threadIdx.x % kWarpSize)};
    exists = place.index < problem.plane;
    begin_kernel();
    if (exists) window = window_at<W>(problem, positions, place, patch);
  }
};

// The pixel and the column of taps that a thread reads in one of its rounds.
struct Reading {
  int pixel, tap;

  __device__ explicit Reading(int round) {
    const unsigned item = round * kThreads + threadIdx.x;
    pixel = item / kTaps, tap = item % kTaps;
  }
};

// One patch.
template <typename T, typename V>
__global__ void __launch_bounds__(kThreads, kBlocks)
    sample_kernel(const __grid_constant__ Forward<T> job, const StoredVolume<V> volume) {
  using W = Wide<T>;
  constexpr int kPitch = 107;  // odd for writing, and close to kTaps modulo the banks for reading
  __shared__ W taps[kWarpSize][kPitch];
  const Problem& problem = job.problem;
  const OwnPixel<W> own(problem, job.positions, problem.patches());
  const Level level = problem.pyramid.levels[own.patch.level];

  // A bit for each column of the window that is inside the level, and above those, one for each such row.
  const Box box = taps_of(own.window, own.patch, level);
  const auto bits = [](int begin, int end) { return (1u << end) - (1u << begin); };
  const unsigned inside = box.is_empty() ? 0
                                         : bits(box.left - own.window.x, box.right - own.window.x) |
                                               bits(box.top - own.window.y, box.bottom - own.window.y) << kTaps;
  const int64_t corner = level.start + int64_t{own.window.y} * level.width + own.window.x;

  const V* const rows = volume.row(problem, own.first);
  V values[kRounds][kTaps];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const Reading reading(round);
    const unsigned theirs = __shfl_sync(kAllLanes, inside, reading.pixel);
    const unsigned needed = theirs >> reading.tap & 1 ? theirs >> kTaps : 0;
    const V* cell =
        rows + reading.pixel * volume.columns + (__shfl_sync(kAllLanes, corner, reading.pixel) + reading.tap);
#pragma unroll
    for (int j = 0; j < kTaps; ++j, cell += level.width) values[round][j] = needed >> j & 1 ? *cell : V{};
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const Reading reading(round);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) taps[reading.pixel][j * kTaps + reading.tap] = widen(values[round][j]);
  }
  __syncthreads();
  for (int i = threadIdx.x / kWarpSize; i < own.patch.columns && own.exists; i += kWarps) {
    blend_column(job, own.patch, own.place, own.window, taps[threadIdx.x % kWarpSize], i);
  }
}

// The cells of level 0 under one tap of level kLevel, which are one aligned vector. A tap outside reads the row's
// first.
template <int kLevel, typename V>
struct PooledTap {
  Vector<V, 1 << kLevel> cells;
  bool inside;

  PooledTap() = default;
  __device__ PooledTap(const Pyramid& pyramid, const V* row, int whole, int offset) {
    const int x = (whole >> kLevel) + offset;
    inside = kLevel < pyramid.count && unsigned(x) < unsigned(pyramid.levels[kLevel].width);
    cells = vector_at<1 << kLevel>(row + (inside ? x << kLevel : 0));
  }

  __device__ Wide<V> mean() const {
    Wide<V> sum = widen(cells[0]);
#pragma unroll
    for (int k = 1; k < 1 << kLevel; ++k) sum += widen(cells[k]);
    return inside ? sum / (1 << kLevel) : 0;
  }
};

// One patch of every level, for 1-D. The coarsest window covers all the others, so a pixel reads one stretch of memory.
template <typename T, typename V>
__global__ void __launch_bounds__(kThreads, kBlocks)
    sample_pooled_kernel(const __grid_constant__ Forward<T> job, const StoredVolume<V> volume) {
  using W = Wide<T>;
  constexpr int kPitch = 43;
  static_assert(kPooledLevels == 4);
  __shared__ W taps[kWarpSize][kPitch];
  const Problem& problem = job.problem;
  const Pyramid& pyramid = problem.pyramid;
  const OwnPixel<W> own(problem, job.positions, problem.cuts);
  const int whole = own.window.x - own.patch.dx;  // of the position on level 0

  const V* const rows = volume.row(problem, own.first);
  struct {
    PooledTap<3, V> of_eight;
    PooledTap<2, V> of_four;
    PooledTap<1, V> of_two;
    PooledTap<0, V> of_one;
  } read[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const Reading reading(round);
    const V* row = rows + min(reading.pixel, problem.plane - 1 - own.first.index) * volume.columns;
    const int x = __shfl_sync(kAllLanes, whole, reading.pixel), offset = own.patch.dx + reading.tap;
    read[round] = {
        {pyramid, row, x, offset}, {pyramid, row, x, offset}, {pyramid, row, x, offset}, {pyramid, row, x, offset}};
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const Reading reading(round);
    W* const tap = taps[reading.pixel] + reading.tap;
    tap[0] = read[round].of_one.mean(), tap[kTaps] = read[round].of_two.mean();
    tap[2 * kTaps] = read[round].of_four.mean(), tap[3 * kTaps] = read[round].of_eight.mean();
  }
  __syncthreads();
  if (!own.exists) return;

  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int l = 0; l < kPooledLevels; ++l) {
    if (l == pyramid.count) break;
    const Mix<W> across = mix_of(((whole & ((1 << l) - 1)) + own.window.x_fraction) / (1 << l), job.slope == 1, l);
    const W* const row = taps[threadIdx.x % kWarpSize] + l * kTaps;
    T* output = job.result + problem.offset(own.place, l * problem.side() + own.patch.channel + warp);
#pragma unroll
    for (int k = 0; k < kRounds; ++k, output += int64_t{kWarps} * problem.plane) {
      const int i = k * kWarps + warp;
      const T value = T(across(row[i], row[i + 1]));
      if (i < own.patch.columns) *output = value;
    }
  }
}

}  // namespace

template <typename T, typename V>
void sample_volume(const Cuda& on, const Forward<T>& job, const StoredVolume<V>& volume) {
  const Problem& problem = job.problem;
  const int64_t runs = int64_t{problem.batch} * ceil_div(problem.plane, kWarpSize);
  if (volume.pooled) {
    launch<sample_pooled_kernel<T, V>>(on, {runs * problem.cuts, kThreads}, job, volume);
  } else {
    launch<sample_kernel<T, V>>(on, {runs * problem.patches(), kThreads}, job, volume);
  }
}

template void sample_volume(const Cuda&, const Forward<Half>&, const StoredVolume<Half>&);
template void sample_volume(const Cuda&, const Forward<BFloat16>&, const StoredVolume<BFloat16>&);
template void sample_volume(const Cuda&, const Forward<BFloat16>&, const StoredVolume<float>&);
template void sample_volume(const Cuda&, const Forward<float>&, const StoredVolume<float>&);
template void sample_volume(const Cuda&, const Forward<double>&, const StoredVolume<double>&);

}  // namespace geomops::correlation::lookup
