// The weight gradient is summed in two steps, both in a fixed order: over each region of positions, then over regions.
#pragma once

#include "geomops/conv/problem.h"
#include "geomops/core/columns.h"
#include "geomops/core/launch.cuh"
#include "geomops/core/tensor.h"

namespace geomops::conv {

// A table that overflows the L2 cache is taken region by region, so that all taps read a region's rows while the cache
// has them. Its last regions are then a quarter as long, or the chip would idle while the last full tap is finished.
// A smaller table is taken tap by tap, from the middle outwards: the fullest taps of a kernel are there.
struct Regions {
  int rows, length, full, count;
  bool in_order;

  Regions(int rows, int wanted_length, bool in_order)
      : rows(rows), length(round_up(wanted_length, 128)), in_order(in_order) {
    count = full = in_order ? std::max(0, rows / length - 1) : ceil_div(rows, length);
    if (in_order) count += ceil_div(rows - full * length, length / 4);
  }

  __device__ int begin(int region) const {
    return min(int64_t{rows}, int64_t{min(region, full)} * length + int64_t{max(region - full, 0)} * (length / 4));
  }

  // The region and the tap whose turn this is.
  __device__ int2 turn(int number, int taps) const {
    const int rank = in_order ? number % taps : number / count;
    return {in_order ? number / taps : number % count, taps / 2 + (rank % 2 ? -(rank + 1) / 2 : rank / 2)};
  }
};

constexpr int kPartialsAtOnce = 4;

// [regions][taps][inputs][pitch]
template <typename Sum>
struct Partials {
  Sum* data;
  int taps, inputs, pitch;

  GEOMOPS_HD int64_t per_region() const { return int64_t{taps} * inputs * pitch; }
  __device__ Sum* of(int region, int tap) const { return data + (int64_t{region} * taps + tap) * inputs * pitch; }
};

namespace detail {

constexpr int kAddThreads = 256;

// A thread owns kPartialsAtOnce adjacent sums. Few sums would not fill the chip, so blockDim.y threads share them, each
// taking every so-manyth region.
template <typename Sum>
__global__ void __launch_bounds__(kAddThreads)
    add_partials_kernel(Table table, Partials<Sum> partials, int regions, Weights out) {
  using Sums = Pack<Sum, kPartialsAtOnce>;
  __shared__ Sums shares[kAddThreads];
  begin_kernel();
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kPartialsAtOnce,
                step = partials.per_region();
  Sums total = {};
  const auto add = [&](const Sums sums) {
    total = make_pack<kPartialsAtOnce>([&](int i) { return total[i] + sums[i]; });
  };
#pragma unroll 4
  for (int region = threadIdx.y; region < regions; region += blockDim.y) {
    add(*reinterpret_cast<const Sums*>(partials.data + region * step + min(first, step - kPartialsAtOnce)));
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || first >= step) return;
  for (int other = 1; other < blockDim.y; ++other) add(shares[other * blockDim.x + threadIdx.x]);
  const int64_t line = first / partials.pitch;
  const int output = first - line * partials.pitch, tap = line / partials.inputs,
            input = line - int64_t{tap} * partials.inputs;
  if (std::is_same_v<Sum, float> && out.dtype == Dtype::float32 && out.strides[2] == 1 &&
      out.outputs == partials.pitch) {
    const int64_t at = table.weight_tap(tap) * out.strides[0] + input * out.strides[1] + output;
    *reinterpret_cast<Sums*>(static_cast<Sum*>(out.data) + at) = total;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPartialsAtOnce; ++i) {
    if (output + i < out.outputs) out.set(table.weight_tap(tap), input, output + i, total[i]);
  }
}

}  // namespace detail

// Calls fill(partials), and adds them up. The sums of a single region may be the result as they are.
template <typename T, typename Fill>
void sum_over_regions(const Cuda& on, const WeightGradient<T>& problem, const Regions& regions, const Fill& fill) {
  Partials<Wide<T>> partials{nullptr, problem.table.taps, problem.out.inputs,
                             round_up(problem.out.outputs, kPartialsAtOnce)};
  const Weights& out = problem.out;
  const bool is_alike = size_of(out.dtype) == sizeof(Wide<T>) && out.strides[2] == 1 &&
                        out.strides[1] == partials.pitch && out.strides[0] == int64_t{out.inputs} * partials.pitch;
  if (regions.count == 1 && is_alike && out.outputs == partials.pitch && !problem.table.flipped) {
    partials.data = static_cast<Wide<T>*>(out.data);
    return fill(partials);
  }
  const Scratch<Wide<T>> memory(on, regions.count * partials.per_region());
  partials.data = memory.data();
  fill(partials);
  const int64_t owners = partials.per_region() / kPartialsAtOnce;
  const int sharing = owners < 32768 ? 16 : 1, across = detail::kAddThreads / sharing;
  launch<detail::add_partials_kernel<Wide<T>>>(on, {ceil_div(owners, across), dim3(across, sharing)}, problem.table,
                                               partials, regions.count, problem.out);
}

}  // namespace geomops::conv
