// CPU threads and vector instructions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

#include "geomops/core/backend.h"
#include "geomops/core/math.h"

namespace geomops {
namespace detail {

#ifdef __x86_64__
// Inlining the whole body here compiles it a second time, for AVX2, so a portable binary still uses it.
template <typename Body>
__attribute__((target("avx2,fma"), flatten)) void run_with_avx2(Body body, int64_t task) {
  body(task);
}
#endif

template <typename Body>
void run_task(const Body& body, int64_t task) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body, task);
#endif
  body(task);
}

}  // namespace detail

// Calls body(task) for each task below `tasks`, on whichever thread is free. If tasks throw, the lowest one's
// exception is rethrown, so that errors do not depend on timing.
template <typename Body>
void run_tasks(const Cpu& on, int64_t tasks, const Body& body) {
  std::exception_ptr error;
  int64_t failed = tasks;
#pragma omp parallel for schedule(dynamic) num_threads(on.threads) if (tasks > 1 && on.threads > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    try {
      detail::run_task(body, task);
    } catch (...) {
#pragma omp critical(geomops_task_error)
      if (task < failed) failed = task, error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

// Cuts [0, count) into ranges that are worth a task each, where one item costs about `cost` element visits.
struct Ranges {
  int64_t count, length;

  Ranges(const Cpu& on, int64_t count, int64_t cost = 1) : count(count) {
    constexpr int64_t kLeastWork = 1 << 14, kTasksPerThread = 4;
    length = std::max(ceil_div(kLeastWork, std::max<int64_t>(cost, 1)), ceil_div(count, on.threads * kTasksPerThread));
  }

  // One range, which runs in order on the calling thread.
  static Ranges whole(int64_t count) {
    Ranges ranges(Cpu{{}, 1}, count);
    ranges.length = count + 1;
    return ranges;
  }

  int64_t size() const { return ceil_div(count, length); }
  int64_t begin(int64_t range) const { return range * length; }
  int64_t end(int64_t range) const { return std::min(count, (range + 1) * length); }
};

// Calls body(item) for every item of the ranges.
template <typename Body>
void for_items(const Cpu& on, const Ranges& ranges, const Body& body) {
  run_tasks(on, ranges.size(), [=](int64_t range) {
    for (int64_t item = ranges.begin(range), end = ranges.end(range); item < end; ++item) body(item);
  });
}

}  // namespace geomops
