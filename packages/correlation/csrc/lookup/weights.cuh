// The gradient of a tile's taps, summed over calls: a matrix of weights, pixels by cells, a chunk of cells at a time.
//
// Four lanes of one warp own a pixel's row of it, so adding needs no atomics and has one order. In each round they work
// out the windows of four calls, one each. Then they spread those windows in turn, each taking three columns.
#pragma once

#include "warp.cuh"

namespace geomops::correlation::lookup {

constexpr int kOwners = 4, kRowsOfWarp = kWarpSize / kOwners;

// A row has as many cells as 64 KiB of shared memory allow. After them come a column that stays 0, and one for each
// owner to drop what falls outside the chunk. The pitch spreads an operand of mma over all banks.
template <typename W>
struct WeightLayout {
  static constexpr int kCells = 768 / sizeof(W), kZero = kCells, kDropped = kCells + 1, kPitch = kCells + 12;
};

// The range of some positions, rounded outward.
struct Extent {
  float least[2] = {INFINITY, INFINITY}, most[2] = {-INFINITY, -INFINITY};

  __device__ void add(int axis, double position) {
    least[axis] = fminf(least[axis], __double2float_rd(position));
    most[axis] = fmaxf(most[axis], __double2float_ru(position));
  }
  __device__ void add(int axis, float position) {
    least[axis] = fminf(least[axis], position), most[axis] = fmaxf(most[axis], position);
  }

  // A box around their taps.
  __device__ Box reach(const Patch& patch, const Level& level) const {
    const Window<float> first = window_of<float>(least[0], least[1], patch),
                        last = window_of<float>(most[0], most[1], patch);
    const Box box = Box{first.x, first.y, last.x + patch.columns + 1, last.y + patch.rows + 1} & level_box(level);
    return box.is_empty() ? no_cells() : box;
  }
};

// Where the next chunk starts: further right in the same rows, or else in a row below.
struct Onward {
  int x = kFar, y = kFar;
};

template <typename T, bool kFlat>
class WeightRow {
 public:
  using W = Wide<T>;

  // `pixel` is -1 outside the image.
  __device__ WeightRow(const Backward<T>& job, int image, int pixel, W* row)
      : job_(job), place_(job.problem.place(image, max(pixel, 0))), calls_(pixel < 0 ? 0 : job.calls), row_(row) {}

  // Of this lane's calls.
  __device__ Extent extent() const {
    Extent extent;
    for (int call = owner(); call < calls_; call += kOwners) {
      with_position(job_.problem, job_.positions[call], place_,
                    [&](auto x, auto y) { extent.add(0, x), extent.add(1, y); });
    }
    return extent;
  }

  // Adds the weights of the chunk's cells, which are numbered row by row.
  __device__ Onward add(const Patch& patch, const Box& chunk) const {
    const Level& level = job_.problem.pyramid.levels[patch.level];
    // In 1-D a window is so small that the loads of a whole round can be under way together.
    constexpr int kAhead = kFlat ? kOwners : 1;
    Onward onward;
    for (int first = 0; first < job_.calls; first += kOwners) {
      [[maybe_unused]] Outputs ahead[kAhead];
      if constexpr (kFlat) {
#pragma unroll
        for (int k = 0; k < kAhead; ++k) ahead[k] = load(min(first + k, job_.calls - 1), patch, 0, 1);
      }
      const int call = first + owner();
      const Window<W> own =
          call < calls_ ? window_at<W>(job_.problem, job_.positions[call], place_, patch) : Window<W>{};
      const Box taps = taps_of(own, patch, level);
      if (!taps.is_empty()) {
        if (taps.bottom > chunk.bottom) onward.y = min(onward.y, max(taps.top, chunk.bottom));
        if (taps.right > chunk.right && taps.top < chunk.bottom && taps.bottom > chunk.top) {
          onward.x = min(onward.x, max(taps.left, chunk.right));
        }
      }
      const unsigned hits = __ballot_sync(kAllLanes, !(taps & chunk).is_empty());
#pragma unroll kAhead
      for (int k = 0; k < kOwners; ++k) {
        if ((hits >> k * kRowsOfWarp & ((1 << kRowsOfWarp) - 1)) == 0) continue;
        const int lane = k * kRowsOfWarp + threadIdx.x % kRowsOfWarp;
        const Window<W> window{__shfl_sync(kAllLanes, own.x, lane), kFlat ? 0 : __shfl_sync(kAllLanes, own.y, lane),
                               __shfl_sync(kAllLanes, own.x_fraction, lane),
                               kFlat ? 0 : __shfl_sync(kAllLanes, own.y_fraction, lane)};
        if (hits >> lane & 1) {
          if constexpr (kFlat) {
            spread(ahead[k], patch, window, chunk);
          } else {
            const int top = chunk.top - window.y - 1, bottom = min(chunk.bottom - window.y, patch.rows);
            spread(load(first + k, patch, max(top, 0), bottom), patch, window, chunk);
          }
        }
        __syncwarp();
      }
    }
    return {least_in_warp(onward.x), least_in_warp(onward.y)};
  }

 private:
  static constexpr int kColumns = ceil_div(kTaps, kOwners), kRows = kFlat ? 1 : kSpan;

  // The gradients of the outputs that this lane's taps went into, from the column before its first.
  struct Outputs {
    T values[kColumns + 1][kRows];
  };

  static __device__ int owner() { return threadIdx.x % kWarpSize / kRowsOfWarp; }

  // Rows outside [top, bottom) are not needed, and are 0. A column outside the patch repeats the nearest.
  __device__ Outputs load(int call, const Patch& patch, int top, int bottom) const {
    const Problem& problem = job_.problem;
    const T* const grad = job_.grads[call] + problem.offset(place_, patch.channel);
    const unsigned needed = (1u << bottom) - (1u << top);
    Outputs outputs;
#pragma unroll
    for (int i = 0; i <= kColumns; ++i) {
      const T* column = grad + min(max(owner() * kColumns + i - 1, 0), patch.columns - 1) * problem.column_stride();
      asm("" : "+l"(column));  // or the compiler keeps all offsets from call to call, and runs out of registers
#pragma unroll
      for (int j = 0; j < kRows; ++j, column += problem.plane)
        outputs.values[i][j] = needed >> j & 1 ? load_global(column) : T{};
    }
    return outputs;
  }

  __device__ void spread(const Outputs& outputs, const Patch& patch, const Window<W>& window, const Box& chunk) const {
    const int first = owner() * kColumns, y = window.y - chunk.top;
    const Mix<W> down = mix_of(window.y_fraction, false, 0);
    Mix<W> across[kColumns];
    W* cells[kColumns];
    int steps[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int tap = first + i, x = window.x + tap - chunk.left;
      across[i] = {tap < patch.columns ? (1 - window.x_fraction) * job_.maps.scale : 0,
                   tap > 0 ? window.x_fraction * job_.maps.scale : 0};
      const bool inside = tap <= patch.columns && unsigned(x) < unsigned(chunk.width());
      cells[i] = row_ + (inside ? y * chunk.width() + x : WeightLayout<W>::kDropped + owner());
      steps[i] = inside ? chunk.width() : 0;
    }
    W above[kColumns] = {};
#pragma unroll
    for (int j = 0; j < (kFlat ? 1 : kTaps); ++j) {
      const bool inside = kFlat || unsigned(y + j) < unsigned(chunk.height());
      W sums[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const W here = j < kRows ? across[i](widen(outputs.values[i + 1][j]), widen(outputs.values[i][j])) : 0;
        sums[i] = inside ? cells[i][j * steps[i]] : 0;
        sums[i] = kFlat ? sums[i] + here : sums[i] + down.near * here + down.far * above[i];
        above[i] = here;
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (inside) cells[i][j * steps[i]] = sums[i];
      }
    }
  }

  const Backward<T>& job_;
  const Place place_;
  const int calls_;
  W* const row_;
};

}  // namespace geomops::correlation::lookup
