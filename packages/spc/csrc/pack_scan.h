// Scans and reductions over packs, in an order that depends on a row's place in its own pack and on nothing else.
//
// Counting from a pack's first row, every 16 rows are folded into a block of tier 1, every 16 of those into one of
// tier 2, and so on. The first m rows are then at most 15 blocks of each tier, by the hexadecimal digits of m. So no
// thread's work grows with the length of a pack, and a pack of under 16 rows is folded row by row.
//
// Blocks need no numbering: a block of 16^t rows holds exactly one place of the form (s + 1) * 16^t - 1, and is
// stored in slot s of its tier. A pack's blocks are thus in consecutive slots.
#pragma once

#include "elements.h"
#include "pack_index.h"
#include "terms.h"

namespace geomops::spc {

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

constexpr int kMaxTiers = 31 / kPackBlockBits;

// How many blocks of a tier fit in so many rows.
GEOMOPS_HD int whole_blocks(int rows, int tier) { return rows >> (tier * kPackBlockBits); }

// Folds the terms at `count` places from `first` into `state`.
template <typename State, typename Source>
GEOMOPS_HD State fold_rows(State state, const Packs& packs, const Source& terms, int first, int count, int channel) {
  return terms.fold(state, packs.row(first), packs.reverse, count, channel);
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
    return Terms<State, State>{{tier[t]}}.fold(state, whole_blocks(pack.begin, t) + first, false, count, channel);
  }

  // Fills a slot of tier t from the tier below.
  GEOMOPS_HD void join(int t, int slot, int channel) const {
    const auto [pack, before] = owner(t, slot);
    if (before >= 0)
      tier[t](slot, channel) = fold(State::identity(), pack, t - 1, before * kPackBlock, kPackBlock, channel);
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

template <typename State, typename Source>
struct FoldRows {
  Blocks<State> blocks;
  Source terms;

  GEOMOPS_HD void operator()(int slot, int channel) const {
    const auto [pack, before] = blocks.owner(1, slot);
    if (before < 0) return;
    blocks.tier[1](slot, channel) =
        fold_rows(State::identity(), blocks.packs, terms, pack.begin + before * kPackBlock, kPackBlock, channel);
  }
};

template <typename State>
struct JoinBlocks {
  Blocks<State> blocks;
  int t;

  GEOMOPS_HD void operator()(int slot, int channel) const { blocks.join(t, slot, channel); }
};

#ifdef __CUDACC__

constexpr int kUpperThreads = 512;

// The upper tiers are too small for a launch each. A thread block takes one channel through all of them.
template <typename State>
__global__ void __launch_bounds__(kUpperThreads)
    upper_tiers_kernel(const __grid_constant__ Blocks<State> blocks, int first_tier) {
  begin_kernel();
  for (int t = first_tier; t <= blocks.tiers; ++t) {
    for (int slot = threadIdx.x; slot < whole_blocks(blocks.packs.rows, t); slot += kUpperThreads) {
      blocks.join(t, slot, blockIdx.x);
    }
    __syncthreads();
  }
}

#endif

// Fills the tiers above the first.
template <typename Backend, typename State>
void join_tiers(const Backend& on, const Blocks<State>& blocks, int channels) {
  for (int t = 2; t <= blocks.tiers; ++t) {
    const int slots = whole_blocks(blocks.packs.rows, t);
#ifdef __CUDACC__
    if (slots <= 2 * kUpperThreads) return launch<upper_tiers_kernel<State>>(on, {channels, kUpperThreads}, blocks, t);
#endif
    for_elements(on, slots, channels, JoinBlocks<State>{blocks, t}, kPackBlock);
  }
}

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

  template <typename Backend, typename Source>
  FoldedBlocks(const Backend& on, const Packs& packs, int channels, const Source& terms, bool with_carries)
      : blocks{packs, std::max(bit_width(packs.longest) - 1, 0) / kPackBlockBits, {}} {
    if (blocks.tiers == 0) return;
    int64_t starts[kMaxTiers + 2] = {0, with_carries ? whole_blocks(packs.rows, 1) : 0};
    for (int t = 1; t <= blocks.tiers; ++t) starts[t + 1] = starts[t] + whole_blocks(packs.rows, t);
    memory = Scratch<State>(on, starts[blocks.tiers + 1] * channels);
    for (int t = 0; t <= blocks.tiers; ++t) blocks.tier[t] = {memory.data() + starts[t] * channels, channels, 1};

    for_elements(on, whole_blocks(packs.rows, 1), channels, FoldRows<State, Source>{blocks, terms}, kPackBlock);
    join_tiers(on, blocks, channels);
    if (with_carries) for_elements(on, whole_blocks(packs.rows, 1), channels, Carry<State>{blocks}, kPackBlock);
  }
};

template <typename State, typename Source, typename Emit>
struct ReducePack {
  Blocks<State> blocks;
  Source terms;
  Emit emit;

  GEOMOPS_HD void operator()(int number, int channel) const {
    const Pack pack = blocks.packs[number];
    const int loose = pack.size % kPackBlock;
    const State whole = blocks.prefix(pack, pack.size, channel);
    emit(number, channel, fold_rows(whole, blocks.packs, terms, pack.begin + pack.size - loose, loose, channel));
  }
};

// Scans kLength consecutive places.
template <typename State, typename Source, typename Emit, int kLength>
struct ScanRun {
  Packs packs;
  Matrix<const State> carries;
  Source terms;
  Emit emit;
  bool exclusive;

  GEOMOPS_HD void operator()(int run, int channel) const {
    const int end = kLength == 1 ? run + 1 : std::min(packs.rows, (run + 1) * kLength);
    for (int place = run * kLength; place < end;) {
      const Pack pack = packs.at(place);
      const int stop = std::min(end, pack.begin + pack.size);
      int taken = place - pack.begin + !exclusive;
      const int loose = taken % kPackBlock;
      State state = fold_rows(carry(pack, taken, channel), packs, terms, pack.begin + taken - loose, loose, channel);
      emit(packs.row(place), channel, state);
      while (++place < stop && kLength > 1) {
        const State term = terms(packs.row(pack.begin + taken++), channel);
        state = taken % kPackBlock == 0 ? carry(pack, taken, channel) : state.then(term);
        emit(packs.row(place), channel, state);
      }
    }
  }

  // The fold of the whole blocks among a pack's first `rows` rows.
  GEOMOPS_HD State carry(Pack pack, int rows, int channel) const {
    if (rows < kPackBlock) return State::identity();
    return carries(whole_blocks(pack.begin, 1) + whole_blocks(rows, 1) - 1, channel);
  }
};

}  // namespace detail

// Calls emit(pack, channel, the fold of the pack's terms) for each of the `count` packs.
template <typename Backend, typename Source, typename Emit>
void reduce_packs(const Backend& on, const Packs& packs, int count, int channels, const Source& terms,
                  const Emit& emit) {
  using State = decltype(terms(0, 0));
  const detail::FoldedBlocks<State> folded(on, packs, channels, terms, false);
  for_elements(on, count, channels, detail::ReducePack<State, Source, Emit>{folded.blocks, terms, emit}, kPackBlock);
}

// How many places one item of a scan takes. Where rows are narrow, a CUDA thread takes only one and folds those before
// it again, from the cache, so that a warp's loads and stores are contiguous.
constexpr int kNarrowRun = std::is_same_v<Backend, Cpu> ? 128 : 1, kWideRun = std::max(kNarrowRun, kPackBlock);

// Calls emit(row, channel, the fold of the pack's terms up to that row) for every row.
template <int kLength, typename Backend, typename Source, typename Emit>
void scan_packs(const Backend& on, const Packs& packs, int channels, bool exclusive, const Source& terms,
                const Emit& emit) {
  using State = decltype(terms(0, 0));
  const detail::FoldedBlocks<State> folded(on, packs, channels, terms, true);
  const detail::ScanRun<State, Source, Emit, kLength> scan{packs, folded.blocks.tier[0], terms, emit, exclusive};
  for_elements(on, ceil_div(packs.rows, kLength), channels, scan, kLength);
}

}  // namespace geomops::spc
