// Sorting Morton codes of up to 48 bits, each with a byte that goes along.
//
// A slot holds the whole of both, so nothing is gathered afterwards. A code of up to 32 bits is its slot's key; a
// longer one is sorted by its low half and then by its high half.
#pragma once

#include "geomops/group/sort.h"

namespace geomops::spc {

struct TaggedCode {
  uint64_t code;
  uint32_t tag;
};

struct Codes {
  static constexpr int kHalfBits = 24;
  static constexpr uint32_t kHalf = (1u << kHalfBits) - 1;
  Slot* slots;
  int size, bits;

  GEOMOPS_HD bool is_split() const { return bits > 32; }

  GEOMOPS_HD Slot pack(TaggedCode entry) const {
    const uint32_t low = is_split() ? entry.code & kHalf : 0, high = is_split() ? entry.code >> kHalfBits : entry.code;
    return {high, static_cast<int32_t>(entry.tag << kHalfBits | low)};
  }

  GEOMOPS_HD TaggedCode operator[](int64_t i) const {
    const Slot slot = slots[i];
    const uint32_t rest = slot.row;
    return {is_split() ? uint64_t{slot.group} << kHalfBits | (rest & kHalf) : slot.group, rest >> kHalfBits};
  }
};

namespace codes {

GEOMOPS_HD Slot swap_halves(Slot slot) {
  const uint32_t rest = slot.row;
  return {rest & Codes::kHalf, static_cast<int32_t>((rest & ~Codes::kHalf) | slot.group)};
}

template <typename Make>
struct Packed {
  Codes codes;
  Make make;
  bool swapped;

  GEOMOPS_HD Slot operator()(int64_t i) const {
    const Slot slot = codes.pack(make(i));
    return swapped ? swap_halves(slot) : slot;
  }
};

struct Swapped {
  const Slot* slots;

  GEOMOPS_HD Slot operator()(int64_t i) const { return swap_halves(slots[i]); }
};

}  // namespace codes

// Stores make(0), make(1), ... as they come.
template <typename On, typename Make>
void fill_codes(const On& on, const Codes& codes, const Make& make) {
  fill_slots(on, codes.size, codes::Packed<Make>{codes, make, false}, codes.slots);
}

// Stores them in ascending order. make(i) may read codes[i].
template <typename On, typename Make>
void sort_codes(const On& on, const Codes& codes, const Make& make) {
  const auto sort = [&](int bits, const auto& make_slot) {
    sort_slots(on, codes.size, static_cast<uint32_t>((uint64_t{1} << bits) - 1), make_slot, codes.slots);
  };
  sort(codes.is_split() ? Codes::kHalfBits : codes.bits, codes::Packed<Make>{codes, make, codes.is_split()});
  if (codes.is_split()) sort(codes.bits - Codes::kHalfBits, codes::Swapped{codes.slots});
}

}  // namespace geomops::spc
