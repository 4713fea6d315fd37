// A stable radix sort of slots by key, least significant digit first.
#pragma once

#include <algorithm>

#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"

#ifdef __CUDACC__
#include "geomops/group/sort_cuda.cuh"
#else
#include "geomops/group/sort_cpu.h"
#endif

namespace geomops {
namespace detail {

template <typename Make>
struct FillSlots {
  Make make;
  Slot* slots;

  GEOMOPS_HD void operator()(int64_t item) const { slots[item] = make(item); }
};

}  // namespace detail

// Writes make(0), ..., make(count - 1) to `slots` as they come.
template <typename Backend, typename Make>
void fill_slots(const Backend& on, int count, const Make& make, Slot* slots) {
  parallel_for(on, count, detail::FillSlots<Make>{make, slots});
}

// Writes make(0), ..., make(count - 1) to `sorted` in order of their keys, none of which exceeds `largest_key`.
// make(i) may read sorted[i], so that a long key can be sorted a word at a time.
template <typename Backend, typename Make>
void sort_slots(const Backend& on, int count, uint32_t largest_key, const Make& make, Slot* sorted) {
  if (count == 0) return;
  const Digits digits(bit_width(largest_key), detail::max_digit_bits(on));
  const Scratch<Slot> scratch(on, count + detail::counter_slots(on));
  // Each pass moves the slots to the other buffer, and the last must arrive in `sorted`.
  Slot *from = sorted, *to = scratch.data();
  if (digits.passes % 2 == 1) std::swap(from, to);
  fill_slots(on, count, make, from);
  detail::sort_passes(on, count, digits, from, to, reinterpret_cast<int*>(scratch.data() + count));
}

}  // namespace geomops
