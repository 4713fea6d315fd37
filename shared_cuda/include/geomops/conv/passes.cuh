// Runs a forward kernel once for each group of taps.
#pragma once

#include "geomops/conv/output.cuh"
#include "geomops/conv/plan.cuh"

namespace geomops::conv {

// Calls pass(plan, group, carry) for each group. Sums are carried between them in the result itself, if it is float32.
template <typename T, typename Pass>
void for_each_group(const Cuda& on, const Forward<T>& problem, const Plans& plans, const Pass& pass) {
  constexpr bool kInPlace = std::is_same_v<T, float>;
  const Scratch<float> scratch(
      on, plans.groups > 1 && !kInPlace ? int64_t{problem.table.rows} * problem.weight.outputs : 0);
  float* const sums = kInPlace ? reinterpret_cast<float*>(problem.out.data) : scratch.data();
  for (int group = 0; group < plans.groups; ++group) {
    const Carry carry{group > 0 ? sums : nullptr, group + 1 < plans.groups ? sums : nullptr};
    pass(Plan(problem.table, plans.entries, plans.groups, group), group, carry);
  }
}

}  // namespace geomops::conv
