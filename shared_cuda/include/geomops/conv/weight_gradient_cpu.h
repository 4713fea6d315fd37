// The weight gradient on the CPU. A task sums one part of the positions for a few taps, as many as keep its sums in
// the cache, and the parts are then added in order. The cuts depend on the sizes alone, never on the threads.
#pragma once

#include "geomops/conv/pairs_cpu.h"
#include "geomops/core/tensor.h"
#include "geomops/core/threads.h"

namespace geomops::conv {
namespace detail {

// Adds the positions from `begin` to `end` to `sums`, which is [inputs, padded outputs] for each of the taps.
template <typename T>
void add_weight_gradient(const WeightGradient<T>& problem, int begin, int end, int first_tap, int taps,
                         const Matrix<Wide<T>>& sums) {
  using W = Wide<T>;
  const Table& table = problem.table;
  const int inputs = problem.out.inputs, outputs = problem.out.outputs;
  const int64_t copy_stride = spread_stride<W>(inputs), panel_stride = spread_stride<W>(Pairs::kChunk * kPanel<W>);
  const Buffer<W> features(Pairs::kChunk * copy_stride), grads(ceil_div(outputs, kPanel<W>) * panel_stride);
  for (int first = begin; first < end; first += Pairs::kBlock) {
    for (int tap = 0; tap < taps; ++tap) {
      const Pairs pairs(table, first_tap + tap, first, std::min(Pairs::kBlock, end - first));
      for (int done = 0; done < pairs.count; done += Pairs::kChunk) {
        const int count = std::min(Pairs::kChunk, pairs.count - done);
        // A loop of these has more misses in flight than the loop of copies.
        for (int i = done; i < done + count; ++i) {
          __builtin_prefetch(&problem.features(pairs.inputs[i], 0));
          __builtin_prefetch(&problem.grad(table.row(first + pairs.places[i]), 0));
        }
        for (int i = 0; i < count; ++i) {
          const int row = table.row(first + pairs.places[done + i]);
          copy_row(problem.features, pairs.inputs[done + i], inputs, features.data() + i * copy_stride);
          copy_row(problem.grad, row, outputs, grads.data() + i * kPanel<W>, panel_stride);
        }
        add_product<W>({inputs, count, outputs, Matrix<const W>{features.data(), 1, copy_stride}, grads.data(),
                        panel_stride, Matrix<W>{&sums(int64_t{tap} * inputs, 0), sums.row_stride}, nullptr});
      }
    }
  }
}

}  // namespace detail

template <typename T>
void weight_gradient(const Cpu& on, const WeightGradient<T>& problem) {
  using W = Wide<T>;
  constexpr int64_t kCacheBytes = 256 << 10, kTasks = 64, kLeastRows = 8 * Pairs::kBlock;
  const Table& table = problem.table;
  const int inputs = problem.out.inputs, outputs = problem.out.outputs;
  if (table.taps == 0 || inputs == 0 || outputs == 0) return;
  const int64_t stride = round_up(outputs, kPanel<W>), tap_size = inputs * stride, part_size = table.taps * tap_size;
  const int group = std::clamp<int64_t>(kCacheBytes / (tap_size * sizeof(W)), 1, table.taps);
  const int groups = ceil_div(table.taps, group);
  const int64_t parts = std::clamp<int64_t>(table.rows / kLeastRows, 1, ceil_div(kTasks, groups));

  const Scratch<W> partial(on, parts * part_size);
  run_tasks(on, parts * groups, [&](int64_t task) {
    const int part = task / groups, first_tap = task % groups * group, taps = std::min(group, table.taps - first_tap);
    W* const sums = partial.data() + part * part_size + first_tap * tap_size;
    std::fill_n(sums, taps * tap_size, W{});
    const auto start = [&](int64_t each) { return static_cast<int>(table.rows * each / parts); };
    detail::add_weight_gradient(problem, start(part), start(part + 1), first_tap, taps, Matrix<W>{sums, stride});
  });

  for_items(on, Ranges(on, int64_t{table.taps} * inputs, parts * outputs), [&](int64_t row) {
    W* const sums = partial.data() + row * stride;
    for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
      for (int output = 0; output < outputs; ++output) sums[output] += sums[part * part_size + output];
    }
    const int tap = table.weight_tap(row / inputs), input = row % inputs;
    for (int output = 0; output < outputs; ++output) problem.out.set(tap, input, output, sums[output]);
  });
}

}  // namespace geomops::conv
