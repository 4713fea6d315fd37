// The passes of the radix sort on the CPU: each thread counts the digits of its share of the slots, then moves it.
#pragma once

#include <algorithm>
#include <utility>

#include "geomops/core/threads.h"
#include "geomops/group/digits.h"
#include "geomops/group/segments.h"

namespace geomops::detail {

inline int max_digit_bits(const Cpu&) { return 11; }

inline int64_t counter_slots(const Cpu& on) { return (int64_t{on.threads} << max_digit_bits(on)) / 2; }

inline void sort_passes(const Cpu& on, int count, Digits digits, Slot* from, Slot* to, int* counters) {
  const int64_t share = std::max(1 << 14, ceil_div(count, on.threads)), shares = ceil_div(count, share);
  const int bins = digits.bins();
  for (int pass = 0; pass < digits.passes; ++pass, std::swap(from, to)) {
    const auto for_slots = [=](auto visit) {
      run_tasks(on, shares, [=](int64_t task) {
        const Slot* const end = from + std::min<int64_t>(count, (task + 1) * share);
        for (const Slot* slot = from + task * share; slot < end; ++slot) {
          visit(*slot, counters[task * bins + digits.of(slot->group, pass)]);
        }
      });
    };
    std::fill_n(counters, shares * bins, 0);
    for_slots([](Slot, int& counter) { ++counter; });
    for (int bin = 0, place = 0; bin < bins; ++bin) {
      for (int64_t task = 0; task < shares; ++task) place += std::exchange(counters[task * bins + bin], place);
    }
    for_slots([=](Slot slot, int& place) { to[place++] = slot; });
  }
}

}  // namespace geomops::detail
