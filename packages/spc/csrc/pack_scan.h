// Scans and reductions over packs, in an order that depends on a row's place in its own pack and on nothing else.
//
// Counting from a pack's first row, every 16 rows are folded into a block of tier 1, every 16 of those into one of
// tier 2, and so on. The first m rows are then at most 15 blocks of each tier, by the hexadecimal digits of m. So no
// thread's work grows with the length of a pack, and a pack of under 16 rows is folded row by row.
//
// Blocks need no numbering: a block of 16^t rows holds exactly one place of the form (s + 1) * 16^t - 1, and is
// stored in slot s of its tier. A pack's blocks are thus in consecutive slots.
//
// A `Terms` gives terms(row, channel), a state. A state has identity(), and an associative then(next).
#pragma once

#include "pack_index.h"

namespace geomops::spc {

template <typename Value>
struct Sum {
  Value value;

  GEOMOPS_HD static Sum identity() { return {0}; }
  GEOMOPS_HD Sum then(Sum next) const { return {value + next.value}; }
};

// The terms that are a matrix's elements.
template <typename T, typename State>
struct Elements {
  Matrix<const T> matrix;

  GEOMOPS_HD State operator()(int row, int channel) const { return {widen(matrix(row, channel))}; }
};

// Stores a state's value.
template <typename T>
struct Store {
  Matrix<T> out;

  template <typename State>
  GEOMOPS_HD void operator()(int row, int channel, const State& state) const {
    out(row, channel) = T(state.value);
  }
};

namespace detail {

template <typename Body>
struct SplitItem {
  Body body;
  int channels;

  GEOMOPS_HD void operator()(int64_t item) const { body(int(item / channels), int(item % channels)); }
};

}  // namespace detail

// Calls body(row, channel) for every element. `cost` is about how many elements one call visits.
template <typename Backend, typename Body>
void for_elements(const Backend& on, int rows, int channels, const Body& body, [[maybe_unused]] int cost = 1) {
#ifdef __CUDACC__
  parallel_for(on, int64_t{rows} * channels, detail::SplitItem<Body>{body, channels});
#else
  for_items(on, Ranges(on, rows, int64_t{channels} * cost), [=](int64_t row) {
    for (int channel = 0; channel < channels; ++channel) body(int(row), channel);
  });
#endif
}

namespace detail {

constexpr int kMaxTiers = 31 / kPackBlockBits;

// How many blocks of a tier fit in so many rows.
GEOMOPS_HD int whole_blocks(int rows, int tier) { return rows >> (tier * kPackBlockBits); }

// Folds the terms at `count` places from `first` into `state`.
template <typename State, typename Terms>
GEOMOPS_HD State fold_rows(State state, const Packs& packs, const Terms& terms, int first, int count, int channel) {
  for (int i = 0; i < count; ++i) state = state.then(terms(packs.row(first + i), channel));
  return state;
}

template <typename State>
struct Blocks {
  Packs packs;
  int tiers;
  // tier[0] is for scans: beside each block of tier 1, the fold of its pack up to that block's end.
  Matrix<State> tier[kMaxTiers + 1];

  // A block's pack, and how many blocks of its tier precede it there: -1 if the slot is unused.
  struct Owner {
    Pack pack;
    int before;
  };
  GEOMOPS_HD Owner owner(int t, int slot) const {
    const Pack pack = packs.at(((slot + 1) << (t * kPackBlockBits)) - 1);
    const int before = slot - whole_blocks(pack.begin, t);
    return {pack, before < whole_blocks(pack.size, t) ? before : -1};
  }

  // Folds `count` of a pack's blocks of tier t, from its block `first`, into `state`.
  GEOMOPS_HD State fold(State state, Pack pack, int t, int first, int count, int channel) const {
    const int slot = whole_blocks(pack.begin, t) + first;
    for (int i = 0; i < count; ++i) state = state.then(tier[t](slot + i, channel));
    return state;
  }

  // The fold of the whole blocks among a pack's first `rows` rows.
  GEOMOPS_HD State prefix(Pack pack, int rows, int channel) const {
    State state = State::identity();
    for (int t = rows < kPackBlock ? 0 : tiers; t > 0; --t) {
      const int blocks = whole_blocks(rows, t), digit = blocks % kPackBlock;
      state = fold(state, pack, t, blocks - digit, digit, channel);
    }
    return state;
  }
};

template <typename State, typename Terms>
struct FoldRows {
  Blocks<State> blocks;
  Terms terms;

  GEOMOPS_HD void operator()(int slot, int channel) const {
    const auto [pack, before] = blocks.owner(1, slot);
    if (before < 0) return;
    blocks.tier[1](slot, channel) =
        fold_rows(State::identity(), blocks.packs, terms, pack.begin + before * kPackBlock, kPackBlock, channel);
  }
};

template <typename State>
struct FoldBlocks {
  Blocks<State> blocks;
  int t;

  GEOMOPS_HD void operator()(int slot, int channel) const {
    const auto [pack, before] = blocks.owner(t, slot);
    if (before < 0) return;
    blocks.tier[t](slot, channel) =
        blocks.fold(State::identity(), pack, t - 1, before * kPackBlock, kPackBlock, channel);
  }
};

template <typename State>
struct Carry {
  Blocks<State> blocks;

  GEOMOPS_HD void operator()(int slot, int channel) const {
    const auto [pack, before] = blocks.owner(1, slot);
    if (before >= 0) blocks.tier[0](slot, channel) = blocks.prefix(pack, (before + 1) * kPackBlock, channel);
  }
};

// The blocks of every tier, and their memory.
template <typename State>
struct FoldedBlocks {
  Blocks<State> blocks;
  Scratch<State> memory;

  template <typename Backend, typename Terms>
  FoldedBlocks(const Backend& on, const Packs& packs, int channels, const Terms& terms, bool with_carries)
      : blocks{packs, std::max(bit_width(packs.longest) - 1, 0) / kPackBlockBits, {}} {
    if (blocks.tiers == 0) return;
    int64_t starts[kMaxTiers + 2] = {0, with_carries ? whole_blocks(packs.rows, 1) : 0};
    for (int t = 1; t <= blocks.tiers; ++t) starts[t + 1] = starts[t] + whole_blocks(packs.rows, t);
    memory = Scratch<State>(on, starts[blocks.tiers + 1] * channels);
    for (int t = 0; t <= blocks.tiers; ++t) blocks.tier[t] = {memory.data() + starts[t] * channels, channels, 1};

    for_elements(on, whole_blocks(packs.rows, 1), channels, FoldRows<State, Terms>{blocks, terms}, kPackBlock);
    for (int t = 2; t <= blocks.tiers; ++t) {
      for_elements(on, whole_blocks(packs.rows, t), channels, FoldBlocks<State>{blocks, t}, kPackBlock);
    }
    if (with_carries) for_elements(on, whole_blocks(packs.rows, 1), channels, Carry<State>{blocks}, kPackBlock);
  }
};

template <typename State, typename Terms, typename Emit>
struct ReducePack {
  Blocks<State> blocks;
  Terms terms;
  Emit emit;

  GEOMOPS_HD void operator()(int number, int channel) const {
    const Pack pack = blocks.packs[number];
    const int loose = pack.size % kPackBlock;
    const State whole = blocks.prefix(pack, pack.size, channel);
    emit(number, channel, fold_rows(whole, blocks.packs, terms, pack.begin + pack.size - loose, loose, channel));
  }
};

// Scans kRun consecutive places. A CUDA thread takes one, and reads the rows before it again from the cache, so that
// a warp's loads and stores are contiguous.
template <typename State, typename Terms, typename Emit, int kRun>
struct ScanRun {
  Packs packs;
  Matrix<const State> carries;
  Terms terms;
  Emit emit;
  bool exclusive;

  GEOMOPS_HD void operator()(int run, int channel) const {
    Pack pack{};
    State state{};
    for (int i = 0; i < kRun; ++i) {
      const int place = run * kRun + i;
      if (place >= packs.rows) return;
      const bool continues = i > 0 && place < pack.begin + pack.size;
      if (!continues) pack = packs.at(place);
      const int taken = place - pack.begin + !exclusive, loose = taken % kPackBlock;
      const int fresh = continues && loose > 0 ? 1 : loose;
      if (fresh == loose) {
        const int slot = whole_blocks(pack.begin, 1) + whole_blocks(taken, 1) - 1;
        state = taken < kPackBlock ? State::identity() : carries(slot, channel);
      }
      state = fold_rows(state, packs, terms, pack.begin + taken - fresh, fresh, channel);
      emit(packs.row(place), channel, state);
    }
  }
};

}  // namespace detail

// Calls emit(pack, channel, the fold of the pack's terms) for each of the `count` packs.
template <typename Backend, typename Terms, typename Emit>
void reduce_packs(const Backend& on, const Packs& packs, int count, int channels, const Terms& terms,
                  const Emit& emit) {
  using State = decltype(terms(0, 0));
  const detail::FoldedBlocks<State> folded(on, packs, channels, terms, false);
  for_elements(on, count, channels, detail::ReducePack<State, Terms, Emit>{folded.blocks, terms, emit}, kPackBlock);
}

// Calls emit(row, channel, the fold of the pack's terms up to that row) for every row.
template <typename Backend, typename Terms, typename Emit>
void scan_packs(const Backend& on, const Packs& packs, int channels, bool exclusive, const Terms& terms,
                const Emit& emit) {
  using State = decltype(terms(0, 0));
  constexpr int kRun = std::is_same_v<Backend, Cuda> ? 1 : 128;
  const detail::FoldedBlocks<State> folded(on, packs, channels, terms, true);
  const detail::ScanRun<State, Terms, Emit, kRun> scan{packs, folded.blocks.tier[0], terms, emit, exclusive};
  for_elements(on, ceil_div(packs.rows, kRun), channels, scan, kRun);
}

}  // namespace geomops::spc
