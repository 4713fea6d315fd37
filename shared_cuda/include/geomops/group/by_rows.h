// Grouping the equal rows of an integer matrix, in lexicographic order. Rows with a negative entry are dropped.
//
// A row's key is a mixed-radix number with a digit for each column, whose base is the span of that column's
// values, so it has as few bits as the data needs. A key past 32 bits is sorted a word at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "geomops/core/fold.h"
#include "geomops/group/extent.h"
#include "geomops/group/number.h"
#include "geomops/group/sort.h"

namespace geomops {
namespace detail {

constexpr int kColumnsAtOnce = 4;
constexpr uint64_t kWordValues = uint64_t{1} << 32;

struct Extents {
  // Unsigned, a negative value is above every other, so it never lowers `low`.
  uint64_t low[kColumnsAtOnce];
  int64_t high[kColumnsAtOnce];

  GEOMOPS_HD static Extents identity() { return {{~0ull, ~0ull, ~0ull, ~0ull}, {0, 0, 0, 0}}; }
  GEOMOPS_HD static Extents merge(Extents a, const Extents& b) {
    GEOMOPS_UNROLL
    for (int i = 0; i < kColumnsAtOnce; ++i) {
      a.low[i] = std::min(a.low[i], b.low[i]);
      a.high[i] = std::max(a.high[i], b.high[i]);
    }
    return a;
  }
};

struct ReadExtents {
  Indices matrix;
  int first, last;

  GEOMOPS_HD Extents operator()(int64_t row) const {
    Extents extents;
    GEOMOPS_UNROLL
    for (int i = 0; i < kColumnsAtOnce; ++i) {
      extents.low[i] = extents.high[i] = matrix(row, std::min(first + i, last));
    }
    return extents;
  }
};

// 32 bits of the key.
struct Word {
  struct Digit {
    int64_t low;
    int column, shift;  // a column that spans more than a word gives two digits, with shifts 0 and 32
    uint32_t weight;
  };
  Digit digits[32];
  int size = 0;
  uint64_t values = 1;
};

// The key's words, least significant first. The last has a value to spare, which sorts dropped rows to the end.
inline std::vector<Word> plan_words(const std::vector<Extent>& extents) {
  std::vector<Word> words(1);
  const auto add_digit = [&](int column, int shift, uint64_t base) {
    if (base == 1) return;
    if (base > kWordValues / words.back().values) words.emplace_back();
    Word& word = words.back();
    word.digits[word.size++] = {extents[column].low, column, shift, static_cast<uint32_t>(word.values)};
    word.values *= base;
  };
  for (int column = static_cast<int>(extents.size()) - 1; column >= 0; --column) {
    const uint64_t span = extents[column].high - extents[column].low;
    add_digit(column, 0, std::min(span + 1, kWordValues));
    add_digit(column, 32, (span >> 32) + 1);
  }
  if (words.back().values == kWordValues) words.emplace_back();
  return words;
}

struct MakeWord {
  Indices matrix;
  int checked_columns;  // all of them for the last word, which marks dropped rows; otherwise none
  const Slot* order;    // from the words before, if any
  Word word;

  GEOMOPS_HD Slot operator()(int64_t item) const {
    const int row = order ? order[item].row : static_cast<int>(item);
    int64_t signs = 0;
    for (int column = 0; column < checked_columns; ++column) signs |= matrix(row, column);
    uint64_t key = 0;
    for (int i = 0; i < word.size; ++i) {
      const Word::Digit& digit = word.digits[i];
      const uint64_t offset = static_cast<uint64_t>(matrix(row, digit.column)) - digit.low;
      key += static_cast<uint32_t>(offset >> digit.shift) * digit.weight;
    }
    // Clamped, since the sort reads only the bits of valid keys, and a dropped row's may be anything.
    return {static_cast<uint32_t>(signs < 0 ? word.values : std::min(key, word.values - 1)), row};
  }
};

// Marks the last slot of each group, so that the marks before a slot are its group's number.
template <bool kOneWord>
struct NumberGroups {
  Indices matrix;
  int rows, columns;
  uint32_t dropped_key;
  const Slot* sorted;
  Slot* slots;
  int* starts;

  GEOMOPS_HD bool marked(int item) const {
    const Slot slot = sorted[item], next = sorted[std::min(item + 1, rows - 1)];
    bool last = item == rows - 1 || slot.group != next.group;
    if constexpr (!kOneWord) {
      for (int column = 0; column < columns && !last; ++column) {
        last = matrix(slot.row, column) != matrix(next.row, column);
      }
    }
    return last && slot.group != dropped_key;
  }

  GEOMOPS_HD void visit(int item, bool last, int group) const {
    slots[item] = {static_cast<uint32_t>(group), sorted[item].row};  // for a dropped row, the number of groups
    if (item == 0) starts[0] = 0;
    if (last) starts[group + 1] = item + 1;
  }
};

}  // namespace detail

// The extent of each column's non-negative values. Waits for the device.
template <typename Backend>
std::vector<Extent> measure_columns(const Backend& on, Indices matrix, int rows, int columns) {
  std::vector<Extent> extents;
  for (int first = 0; first < columns; first += detail::kColumnsAtOnce) {
    const auto found = fold(on, rows, detail::ReadExtents{matrix, first, columns - 1});
    for (int i = 0; i < std::min(detail::kColumnsAtOnce, columns - first); ++i) {
      extents.push_back({static_cast<int64_t>(std::min<uint64_t>(found.low[i], found.high[i])), found.high[i]});
    }
  }
  return extents;
}

// Groups the rows, given bounds on each column of those that are kept, and waits for the device. `slots` has room for
// `rows` entries, and `starts` for one more.
template <typename Backend>
Segments group_by_rows(const Backend& on, Indices matrix, int rows, const std::vector<Extent>& extents, Slot* slots,
                       int* starts) {
  if (rows == 0) {
    zero(on, starts, 1);
    return {slots, starts, 0, 0};
  }
  const int columns = static_cast<int>(extents.size());
  const std::vector<detail::Word> words = detail::plan_words(extents);
  const Scratch<Slot> sorted(on, rows);
  for (const detail::Word& word : words) {
    const bool first = &word == &words.front(), last = &word == &words.back();
    const detail::MakeWord make{matrix, last ? columns : 0, first ? nullptr : sorted.data(), word};
    sort_slots(on, rows, static_cast<uint32_t>(last ? word.values : word.values - 1), make, sorted.data());
  }
  Segments segments{slots, starts, rows, 0};
  const auto number = [&](auto one_word) {
    const auto dropped_key = static_cast<uint32_t>(words.back().values);
    using Body = detail::NumberGroups<decltype(one_word)::value>;
    number_marked(on, rows, Body{matrix, rows, columns, dropped_key, sorted.data(), slots, starts}, &segments.groups);
  };
  words.size() == 1 ? number(std::true_type{}) : number(std::false_type{});
  return segments;
}

}  // namespace geomops
