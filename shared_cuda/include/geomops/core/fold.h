// fold(on, count, body) merges body(item) over all items and returns the result to the host, so on CUDA it
// waits for the device. The result's type has a static identity() and a commutative static merge(a, b).
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "geomops/core/parallel_for.h"

#ifdef __CUDACC__
#include <cub/block/block_reduce.cuh>

#include "geomops/core/mailbox.cuh"
#endif

namespace geomops {

#ifdef __CUDACC__

namespace detail {

constexpr int kFoldThreads = 1024;

// One block a multiprocessor. Each posts its own result, so nothing has to be cleared first.
template <typename Value, typename Body>
__global__ void __launch_bounds__(kFoldThreads)
    fold_kernel(int64_t count, const __grid_constant__ Body body, Value* results) {
  using Reduce = cub::BlockReduce<Value, kFoldThreads>;
  __shared__ typename Reduce::TempStorage storage;
  begin_kernel();
  Value value = Value::identity();
  const int64_t step = int64_t{gridDim.x} * kFoldThreads;
#pragma unroll 4
  for (int64_t item = blockIdx.x * kFoldThreads + threadIdx.x; item < count; item += step) {
    value = Value::merge(value, body(item));
  }
  value = Reduce(storage).Reduce(value, [](const Value& a, const Value& b) { return Value::merge(a, b); });
  if (threadIdx.x == 0) results[blockIdx.x] = value;
}

}  // namespace detail

template <typename Body>
auto fold(const Cuda& on, int64_t count, const Body& body) {
  using Value = decltype(body(0));
  const int64_t blocks = std::min<int64_t>(
      {ceil_div(count, 4 * detail::kFoldThreads), chip(on).multiprocessors, Mailbox::kBytes / int64_t{sizeof(Value)}});
  const Mailbox mailbox(on);
  launch<detail::fold_kernel<Value, Body>>(on, {blocks, detail::kFoldThreads}, count, body, mailbox.address<Value>());
  const Value* results = mailbox.read<Value>();
  return std::accumulate(results, results + blocks, Value::identity(), Value::merge);
}

#else

template <typename Body>
auto fold(const Cpu& on, int64_t count, const Body& body) {
  using Value = decltype(body(0));
  const Ranges ranges(on, count);
  std::vector<Value> results(ranges.size());
  run_tasks(on, ranges.size(), [=, &results](int64_t range) {
    Value value = Value::identity();
    for (int64_t item = ranges.begin(range); item < ranges.end(range); ++item) {
      value = Value::merge(value, body(item));
    }
    results[range] = value;
  });
  return std::accumulate(results.begin(), results.end(), Value::identity(), Value::merge);
}

#endif

}  // namespace geomops
