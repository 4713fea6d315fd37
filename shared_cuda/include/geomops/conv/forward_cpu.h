// The convolution on the CPU. A thread keeps the sums of a block of positions in its cache and adds one tap after
// another to them, so a row's result depends neither on the blocks nor on the threads.
#pragma once

#include "geomops/conv/pairs_cpu.h"
#include "geomops/core/tensor.h"
#include "geomops/core/threads.h"

namespace geomops::conv {
namespace detail {

// The weights as [taps, panels, inputs, kPanel], rounded to T and widened.
template <typename T>
class PanelledWeights {
  using W = Wide<T>;

 public:
  PanelledWeights(const Cpu& on, const Weights& weight)
      : panels_(ceil_div(weight.outputs, kPanel<W>)),
        panel_stride_(int64_t{weight.inputs} * kPanel<W>),
        values_(on, weight.taps * panels_ * panel_stride_) {
    for_items(on, Ranges(on, weight.taps * panels_, panel_stride_), [&](int64_t panel) {
      const int tap = panel / panels_, first = panel % panels_ * kPanel<W>;
      W* target = values_.data() + panel * panel_stride_;
      for (int input = 0; input < weight.inputs; ++input) {
        for (int output = first; output < first + kPanel<W>; ++output) {
          *target++ = output < weight.outputs ? widen(weight.get<T>(tap, input, output)) : W{};
        }
      }
    });
  }

  const W* of_tap(int tap) const { return values_.data() + tap * panels_ * panel_stride_; }
  int64_t panel_stride() const { return panel_stride_; }

 private:
  int64_t panels_, panel_stride_;
  Scratch<W> values_;
};

}  // namespace detail

template <typename T>
void forward(const Cpu& on, const Forward<T>& problem) {
  using W = Wide<T>;
  const Table& table = problem.table;
  const int inputs = problem.weight.inputs, outputs = problem.weight.outputs;
  if (table.rows == 0 || outputs == 0) return;
  const detail::PanelledWeights<T> weights(on, problem.weight);
  const Epilogue& epilogue = problem.epilogue;
  const Buffer<W> slopes(outputs), offsets(outputs), zeros(outputs);
  for (int output = 0; output < outputs; ++output) {
    const auto line = epilogue.line<T>(output);
    slopes.data()[output] = line.slope, offsets.data()[output] = line.offset;
  }
  const bool is_plain = !epilogue.mean.data && !epilogue.residual && !epilogue.relu;
  const W* const start = is_plain ? offsets.data() : zeros.data();

  // Few rows are shared out in smaller blocks, though each block reads all of the weights.
  const int block = std::clamp(ceil_div(table.rows, on.threads), Pairs::kBlock / 8, Pairs::kBlock);
  const Ranges ranges(on, ceil_div(table.rows, block), int64_t{block} * table.taps * outputs);
  const int64_t copy_stride = spread_stride<W>(inputs), sum_stride = spread_stride<W>(round_up(outputs, kPanel<W>));
  run_tasks(on, ranges.size(), [&](int64_t range) {
    const Buffer<W> copies(Pairs::kChunk * copy_stride), buffer(block * sum_stride);
    const Matrix<W> sums{buffer.data(), sum_stride};
    for (int64_t each = ranges.begin(range); each < ranges.end(range); ++each) {
      const int first = each * block, positions = std::min(block, table.rows - first);
      for (int place = 0; place < positions; ++place) std::copy_n(start, outputs, &sums(place, 0));
      for (int tap = 0; inputs > 0 && tap < table.taps; ++tap) {
        const Pairs pairs(table, tap, first, positions);
        for (int done = 0; done < pairs.count; done += Pairs::kChunk) {
          const int count = std::min(Pairs::kChunk, pairs.count - done);
          for (int i = 0; i < count; ++i) {
            copy_row(problem.features, pairs.inputs[done + i], inputs, copies.data() + i * copy_stride);
          }
          add_product<W>({count, inputs, outputs, Matrix<const W>{copies.data(), copy_stride},
                          weights.of_tap(table.weight_tap(tap)), weights.panel_stride(), sums, pairs.places + done});
        }
      }
      for (int place = 0; place < positions; ++place) {
        const W* const row = &sums(place, 0);
        T* const out = &problem.out(table.row(first + place), 0);
        if (is_plain) {
#pragma omp simd
          for (int output = 0; output < outputs; ++output) out[output] = T(row[output]);
          continue;
        }
        for (int output = 0; output < outputs; ++output) {
          const W value = row[output] * slopes.data()[output] + offsets.data()[output];
          out[output] = epilogue.finish<T>(value, out + output - problem.out.data);
        }
      }
    }
  });
}

}  // namespace geomops::conv
