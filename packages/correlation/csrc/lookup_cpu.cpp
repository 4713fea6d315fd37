// The look-up on the CPU, pixel by pixel.
#include <utility>
#include <vector>

#include "geomops/core/threads.h"
#include "lookup/window.h"

namespace geomops::correlation::lookup {
namespace {

template <typename T>
struct Lanes {
  static constexpr int kCount = 32 / sizeof(T);
  typedef T Type __attribute__((vector_size(32), aligned(sizeof(T))));

  static const Type& at(const T* first) { return *reinterpret_cast<const Type*>(first); }
  static Type& at(T* first) { return *reinterpret_cast<Type*>(first); }
};

// Calls fill(image, pixel, level number, y, left, right, taps) for each row of a window that is inside its level, and
// blends. A task takes a run of pixels through one patch at a time, which keeps the lines that it writes in the cache.
template <typename T, typename Fill>
void blend_windows(const Cpu& on, const Forward<T>& job, const Fill& fill) {
  constexpr int kRun = 128;
  const Problem& problem = job.problem;
  const int pixels = problem.height * problem.width, runs = ceil_div(pixels, kRun);
  run_tasks(on, int64_t{problem.images} * runs, [&](int64_t task) {
    const int image = task / runs, begin = task % runs * kRun, end = std::min(begin + kRun, pixels);
    const Place origin = problem.place(image, 0);
    for (int number = 0; number < problem.patches(); ++number) {
      const Patch patch = problem.patch(number);
      for (int pixel = begin; pixel < end; ++pixel) {
        const Place place{origin.n, origin.index + pixel};
        const Window<T> window = window_at<T>(problem, job.positions, place, patch);
        const Box box = taps_of(window, patch, problem.pyramid.levels[patch.level]);
        T taps[kTaps * kTaps];
        std::fill_n(taps, (patch.rows + 1) * kTaps, T{});
        for (int y = box.top; y < box.bottom && !box.is_empty(); ++y) {
          fill(image, pixel, patch.level, y, box.left, box.right,
               taps + (y - window.y) * kTaps + (box.left - window.x));
        }
        for (int i = 0; i < patch.columns; ++i) blend_column(job, patch, place, window, taps, i);
      }
    }
  });
}

// One pixel's gradient of its taps, summed over calls, by cell.
template <typename T>
class CellWeights {
 public:
  explicit CellWeights(const Backward<T>& job) : job_(job), weights_(job.problem.pyramid.cells) {}

  void add(int call, Place place, const Patch& patch) {
    const Problem& problem = job_.problem;
    const Level& level = problem.pyramid.levels[patch.level];
    const Window<T> window = window_at<T>(problem, job_.positions[call], place, patch);
    const Box box = taps_of(window, patch, level);
    if (box.is_empty()) return;
    const Mix<T> across = mix_of(window.x_fraction, false, 0), down = mix_of(window.y_fraction, false, 0);
    const T* grad = job_.grads[call] + problem.offset(place, patch.channel);
    T before[kTaps + 1] = {};  // the outputs of the row above, with a zero on either side
    for (int j = 0; j <= patch.rows && window.y + j < box.bottom; ++j) {
      T row[kTaps + 1] = {};
      for (int i = 0; i < patch.columns && j < patch.rows; ++i) {
        row[i + 1] = grad[i * problem.column_stride() + int64_t{j} * problem.plane];
      }
      for (int x = box.left; x < box.right && window.y + j >= box.top; ++x) {
        const int i = x - window.x, cell = level.cell(window.y + j, x);
        if (weights_[cell] == 0) touched_[count_++] = cell;
        weights_[cell] += down(across(row[i + 1], row[i]), across(before[i + 1], before[i]));
      }
      std::copy_n(row, kTaps + 1, before);
    }
  }

  // Calls use(cell, weight) for each weight that is not zero, and clears it.
  template <typename Use>
  void drain(const Use& use) {
    for (int k = 0; k < count_; ++k) {
      const T weight = std::exchange(weights_[touched_[k]], 0);
      if (weight != 0) use(touched_[k], weight * job_.maps.scale);
    }
    count_ = 0;
  }

 private:
  const Backward<T>& job_;
  std::vector<T> weights_;
  int touched_[kMaxCalls * kTaps * kTaps], count_ = 0;
};

// target += weight * the channels of one cell, from `begin` to `end`.
template <typename T>
void add_scaled(T* target, T weight, Features<const T> map, int image, int cell, Share channels) {
  const T* source = map.at(image, cell, channels.begin);
  for (int c = channels.begin; c < channels.end; c += map.kSlab, source += map.slab_stride) {
    GEOMOPS_UNROLL
    for (int k = 0; k < map.kSlab; k += Lanes<T>::kCount)
      Lanes<T>::at(target + c + k) += weight * Lanes<T>::at(source + k);
  }
}

}  // namespace

template <typename T, typename V>
void sample_volume(const Cpu& on, const Forward<T>& job, const StoredVolume<V>& volume) {
  const Problem& problem = job.problem;
  blend_windows(on, job, [&](int image, int pixel, int level, int y, int left, int right, T* taps) {
    const V* row = volume.data + (int64_t{image} * problem.height * problem.width + pixel) * volume.columns;
    for (int x = left; x < right; ++x) {
      if (volume.pooled) {
        T sum = 0;
        for (int k = x << level; k < (x + 1) << level; ++k) sum += row[k];
        *taps++ = sum / (1 << level);
      } else {
        *taps++ = row[problem.pyramid.levels[level].cell(y, x)];
      }
    }
  });
}

template <typename T>
void multiply_windows(const Cpu& on, const Forward<T>& job, const Maps<T>& maps) {
  using L = Lanes<T>;
  const Problem& problem = job.problem;
  blend_windows(on, job, [&](int image, int pixel, int level, int y, int left, int right, T* taps) {
    const T *first = maps.first.at(image, pixel, 0),
            *cells = maps.pyramid.at(image, problem.pyramid.levels[level].cell(y, left), 0);
    int64_t offsets[kTaps];
    for (int k = 0; k < kTaps; ++k) offsets[k] = int64_t{std::min(k, right - left - 1)} * maps.pyramid.cell_stride;
    typename L::Type sums[kTaps] = {};
    for (int c = 0; c < problem.channels; c += maps.first.kSlab) {
      for (int part = 0; part < maps.first.kSlab; part += L::kCount) {
#pragma GCC unroll 16
        for (int k = 0; k < kTaps; ++k) sums[k] += L::at(first + part) * L::at(cells + offsets[k] + part);
      }
      first += maps.first.slab_stride, cells += maps.pyramid.slab_stride;
    }
    for (int k = 0; k < right - left; ++k) {
      T sum = 0;
      for (int lane = 0; lane < L::kCount; ++lane) sum += sums[k][lane];
      taps[k] = sum * maps.scale;
    }
  });
}

// Tasks split the channels, so that no two add to the same element and every sum has one order.
template <typename T>
void add_gradients(const Cpu& on, const Backward<T>& job) {
  const Problem& problem = job.problem;
  const int parts = std::min(ceil_div(on.threads, problem.images), problem.channels / kChannelMultiple);
  run_tasks(on, int64_t{problem.images} * parts, [&](int64_t task) {
    const int image = task / parts;
    const Share channels = share_of(problem.channels, parts, task % parts, kChannelMultiple);
    const auto row = [&](T* grad, int cells, int cell) {
      return grad + (int64_t{image} * cells + cell) * problem.channels;
    };
    CellWeights<T> weights(job);
    for (int number = 0; number < problem.patches() && channels.begin < channels.end; ++number) {
      const Patch patch = problem.patch(number);
      for (int pixel = 0; pixel < problem.height * problem.width; ++pixel) {
        const Place place = problem.place(image, pixel);
        for (int call = 0; call < job.calls; ++call) weights.add(call, place, patch);
        weights.drain([&](int cell, T weight) {
          if (job.first_grad) {
            add_scaled(row(job.first_grad, problem.padded_pixels(), pixel), weight, job.maps.pyramid, image, cell,
                       channels);
          }
          if (job.pyramid_grad) {
            add_scaled(row(job.pyramid_grad, problem.pyramid.cells, cell), weight, job.maps.first, image, pixel,
                       channels);
          }
        });
      }
    }
  });
}

template void sample_volume(const Cpu&, const Forward<float>&, const StoredVolume<float>&);
template void sample_volume(const Cpu&, const Forward<double>&, const StoredVolume<double>&);
template void multiply_windows(const Cpu&, const Forward<float>&, const Maps<float>&);
template void multiply_windows(const Cpu&, const Forward<double>&, const Maps<double>&);
template void add_gradients(const Cpu&, const Backward<float>&);
template void add_gradients(const Cpu&, const Backward<double>&);

}  // namespace geomops::correlation::lookup
