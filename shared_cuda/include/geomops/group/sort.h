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

// The room that a sort needs beside its result.
template <typename Backend>
int64_t spare_slots(const Backend& on, int count) {
  return count + detail::counter_slots(on);
}

namespace detail {

template <bool kMayFillInKernel, typename Backend, typename Make>
void sort_with(const Backend& on, int count, uint32_t largest_key, const Make& make, Slot* sorted, Slot* spare) {
  if (count == 0) return;
  const Digits digits(bit_width(largest_key), max_digit_bits(on));
  int* const counters = reinterpret_cast<int*>(spare + count);
  // Each pass moves the slots to the other buffer, and the last must arrive in `sorted`.
  Slot *from = sorted, *to = spare;
  if (digits.passes % 2 == 1) std::swap(from, to);
  if constexpr (kMayFillInKernel && std::is_same_v<Backend, Cuda>) {
    constexpr int kFew = 1 << 17;  // more are made sooner by a kernel that fills the chip
    if (count <= kFew) return sort_passes(on, count, digits, from, to, counters, make);
  }
  fill_slots(on, count, make, from);
  sort_passes(on, count, digits, from, to, counters);
}

}  // namespace detail

// Writes make(0), ..., make(count - 1) to `sorted` in order of their keys, none of which exceeds `largest_key`.
// make(i) may read sorted[i], so that a long key can be sorted a word at a time.
template <typename Backend, typename Make>
void sort_slots(const Backend& on, int count, uint32_t largest_key, const Make& make, Slot* sorted) {
  const Scratch<Slot> spare(on, count == 0 ? 0 : spare_slots(on, count));
  detail::sort_with<false>(on, count, largest_key, make, sorted, spare.data());
}

// The same where the host's time counts. It allocates nothing, and sorts few slots in one launch, at the price of
// compiling the kernel again for each `Make`.
template <typename Backend, typename Make>
void sort_slots(const Backend& on, int count, uint32_t largest_key, const Make& make, Slot* sorted, Slot* spare) {
  detail::sort_with<true>(on, count, largest_key, make, sorted, spare);
}

}  // namespace geomops
