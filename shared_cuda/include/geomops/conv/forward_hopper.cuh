// The gather-GEMM on sm_90a. One block stays on each multiprocessor and takes tiles of a few bands by some outputs,
// heaviest first. Its warps have these roles, joined by two rings in shared memory:
//
//   scheduler    One thread. It claims a tile, and queues a job for each of the tile's taps, with that tap's input
//                rows. A last job has the output rows, and the epilogue's lines.
//   gatherers    A few warps. For each job they fill stages that are 128 bytes deep: rows by cp.async, with zeros for
//                those that are absent, and weights by one bulk copy.
//   relay        One thread, for 16-bit types. It makes the proxy fence that PTX asks for between cp.async and wgmma.
//                Tiles that have no warp to spare leave that to the multipliers.
//   multipliers  A warpgroup for each band. It runs a product of stage_product.cuh on the stages whose tap its band
//                has, and stores its sums.
//
// The rings run on across taps and tiles, so none of the three dependent loads (mask, entry, row) is ever waited for.
#pragma once

#include "geomops/conv/passes.cuh"
#include "geomops/conv/ring.cuh"
#include "geomops/conv/stage_product.cuh"
#include "geomops/ptx/setmaxnreg.cuh"

namespace geomops::conv {

// kBands bands of rows by kWidth outputs. There are as many gathering warps as the multipliers' registers leave room
// for.
template <int kBands_, int kWidth_, int kGatherers_>
struct HopperTile {
  static constexpr int kBands = kBands_, kWidth = kWidth_, kGatherers = kGatherers_;
};

namespace detail {

template <typename Product, typename Tile>
struct HopperBlock {
  using T = typename Product::T;
  static constexpr int kBands = Tile::kBands, kWidth = Tile::kWidth, kGatherers = Tile::kGatherers;
  static constexpr int kRows = kBands * kBand, kLines = parts_of(Product::kLayout) * kWidth, kMultipliers = 4 * kBands;
  // Floats go through registers, and each lane answers for its loads. 16-bit rows are read by wgmma itself.
  static constexpr bool kLanesRead = sizeof(T) == 4;
  // Registers are shared out among whole warpgroups, so one more warp in the last costs none.
  static constexpr bool kRelays = !kLanesRead && (kGatherers + 1) % 4 != 0;
  static constexpr int kScheduler = kMultipliers + kGatherers, kThreads = (kScheduler + 1 + kRelays) * kWarpSize;
  static constexpr int kDepth = kStageDepth, kStageBytes = (kRows + kLines) * kDepth * sizeof(Granule);
  static constexpr int kStages = (212 << 10) / kStageBytes, kJobs = kStages + 4;
  // Three warpgroups start with 168 registers a thread, which is too few for 128 sums and terms and a whole stage.
  static constexpr bool kLendsRegisters = std::is_same_v<Product, SplitStage> && kWidth == 128;
  static_assert(!kLendsRegisters || kThreads == 3 * ptx::kWarpgroupSize);
  static constexpr int kShare = 16;
  static constexpr int kStop = -1;

  struct alignas(16) Job {
    int tap;  // plan.taps to store the tile, or kStop
    int column_tile;
    uint32_t bands;  // those that have this tap
  };

  struct Stage {
    Granule rows[kRows][kDepth], weights[kLines * kDepth];
  };

  struct Shared {
    Stage stages[kStages];
    int job_rows[kJobs][kRows];
    float2 job_lines[kJobs][kWidth];  // a load from the L1 cache would queue behind the gatherers' misses
    Job jobs[kJobs];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<kJobs> job_barriers;
    ptx::Barrier fenced[kStages];
  };

  Shared& shared;
  const Plan& plan;
  const PackedWeights& weights;

  __device__ void initialise() const {
    for (auto& each : shared.stage_barriers.filled) each.initialise(kGatherers * kWarpSize + 1);
    for (auto& each : shared.stage_barriers.emptied) each.initialise(kMultipliers * (kLanesRead ? kWarpSize : 1));
    for (auto& each : shared.fenced) each.initialise(1);
    for (auto& each : shared.job_barriers.filled) each.initialise(1);
    for (auto& each : shared.job_barriers.emptied) each.initialise(kScheduler * kWarpSize + kRelays);
    ptx::fence_shared_for_async();
  }

  __device__ void schedule(int tiles, int* claimed, const Output<T>& out) const {
    RingCursor jobs(shared.job_barriers);
    for (int tile = blockIdx.x; tile < tiles; tile = gridDim.x + atomicAdd(claimed, 1)) {
      const int first = tile / weights.tiles * kRows, column_tile = tile % weights.tiles;
      const auto queue = [&](int tap, uint32_t bands) {
        jobs.wait_until_emptied();
        ptx::fence_shared_for_async();  // the rows that the copy replaces were read by ordinary loads
        shared.jobs[jobs.slot] = {tap, column_tile, bands};
        if (tap == plan.taps && out.lines) {
          jobs.filled().add_bulk_copy(shared.job_lines[jobs.slot], out.lines + column_tile * kWidth,
                                      sizeof(shared.job_lines[0]));
        }
        jobs.filled().arrive_with_bulk_copy(shared.job_rows[jobs.slot], plan.inputs(tap) + first, kRows * sizeof(int));
        jobs.advance();
      };
      const auto masks = make_pack<kBands>([&](int band) { return uint32_t(plan.masks()[first / kBand + band]); });
      uint32_t any = 0;
#pragma unroll
      for (int band = 0; band < kBands; ++band) any |= masks[band];
      for (LiveTaps live(plan, any); live.next();) {
        uint32_t bands = 0;
#pragma unroll
        for (int band = 0; band < kBands; ++band) bands |= (masks[band] >> live.bit & 1) << band;
        queue(live.tap, bands);
      }
      queue(plan.taps, 0);
    }
    jobs.wait_until_emptied();
    shared.jobs[jobs.slot].tap = kStop;
    jobs.filled().arrive();
  }

  // The warps take shares of 16 rows in turn. Eight lanes copy a row's 128 bytes, for four adjacent rows.
  __device__ void gather(int warp, const Rows& features, const Output<T>& out, const Carry& carry) const {
    RingCursor jobs(shared.job_barriers);
    RingCursor stages(shared.stage_barriers);
    constexpr int kTurnRows = kGatherers * kShare, kTurns = ceil_div(kRows, kTurnRows);
    const int lane = threadIdx.x % kWarpSize, column = lane % kDepth, first_row = warp * kShare + lane / kDepth * 4;
    for (;; jobs.release()) {
      jobs.wait_until_filled();
      const Job job = shared.jobs[jobs.slot];
      if (job.tap == kStop) break;
      if (job.tap == plan.taps) {
        if (!out.residual && !carry.from) continue;
        // The multipliers are still some stages from their store, whose loads would each wait for memory.
#pragma unroll 1
        for (int row = warp * kWarpSize + lane; row < kRows; row += kGatherers * kWarpSize) {
          out.prefetch(shared.job_rows[jobs.slot][row], job.column_tile * kWidth, kWidth, carry);
        }
        continue;
      }
#pragma unroll 1
      for (int done = 0; done < weights.granules_per_tap; done += kDepth, stages.advance()) {
        auto& stage = shared.stages[stages.slot];
        const int depth = min(kDepth, weights.granules_per_tap - done), granule = done + column;
        stages.wait_until_emptied();
        if (warp == kGatherers - 1 && lane == 0) {
          const int slab = ((plan.first_tap + job.tap) * weights.granules_per_tap + done) / unsigned{kSlab};
          stages.filled().arrive_with_bulk_copy(stage.weights, weights.slab(job.column_tile, slab),
                                                depth * kLines * sizeof(Granule));
        }
        const Rows source = features.from(granule);
        const uint32_t bands = column < depth ? job.bands : 0, limit = source.granules > 0 ? 1u << 31 : 0;
        const auto inputs = make_pack<kTurns>([&](int turn) {
          return *reinterpret_cast<const Pack<uint32_t, 4>*>(shared.job_rows[jobs.slot] +
                                                             min(first_row + turn * kTurnRows, kRows - 4));
        });
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (!(bands >> (turn * kGatherers + warp) / (kBand / kShare) & 1)) continue;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            ptx::copy_async<16>(&stage.rows[first_row + i][column ^ (first_row % 8 + i)] + turn * kTurnRows * kDepth,
                                source.at(inputs[turn][i]), inputs[turn][i] < limit);
          }
        }
        stages.filled().arrive_after_copies();
      }
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  __device__ void relay() const {
    RingCursor jobs(shared.job_barriers);
    RingCursor stages(shared.stage_barriers);
    for (;;) {
      jobs.wait_until_filled();
      const int tap = shared.jobs[jobs.slot].tap;
      if (tap == kStop) return;
      jobs.release();
#pragma unroll 1
      for (int left = tap == plan.taps ? 0 : weights.granules_per_tap; left > 0; left -= kDepth, stages.advance()) {
        stages.wait_until_filled();
        ptx::fence_shared_for_async();
        shared.fenced[stages.slot].arrive();
      }
    }
  }

  __device__ void multiply(int band, const Output<T>& out, const Carry& carry) const {
    RingCursor jobs(shared.job_barriers);
    RingCursor stages(shared.stage_barriers);
    // The broadcasts show the compiler that branches on a job are uniform.
    const auto next_job = [&] {
      jobs.wait_until_filled();
      const Job job = shared.jobs[jobs.slot];
      return Job{__shfl_sync(kAllLanes, job.tap, 0), job.column_tile, __shfl_sync(kAllLanes, job.bands, 0)};
    };
    for (Job job = next_job(); job.tap != kStop; job = next_job()) {
      float sums[kWidth / 8][4] = {};
      ptx::pin(sums);
      for (; job.tap != plan.taps; job = next_job()) {
        jobs.release();
#pragma unroll 1
        for (int left = weights.granules_per_tap; left > 0; left -= kDepth) {
          kRelays ? stages.wait_for(shared.fenced) : stages.wait_until_filled();
          const Stage& stage = shared.stages[stages.slot];
          if (job.bands >> band & 1) {
            if (!kLanesRead && !kRelays) ptx::fence_shared_for_async();
            Product::add(sums, stage.rows[band * kBand], stage.weights, left > kSlab ? 2 : 1);
          }
          __syncwarp();
          stages.release(kLanesRead || threadIdx.x % kWarpSize == 0);  // a warp's products end together
        }
      }
      store(sums, jobs.slot, band, out, carry);
      jobs.release();
    }
  }

 private:
  __device__ void store(float (&sums)[kWidth / 8][4], int slot, int band, const Output<T>& out,
                        const Carry& carry) const {
    // As many runs at once as the registers beside the sums can load for.
    constexpr int kRuns = kLanesRead && kBands * kWidth == 512 ? 1 : kWidth % 64 == 0 ? 2 : kWidth / kColumnGroup;
    const int warp = threadIdx.x / kWarpSize % 4, lane = threadIdx.x % kWarpSize;
    const int* const rows = shared.job_rows[slot] + band * kBand + 16 * warp + lane / 4;
#pragma unroll
    for (int run = 0; run < kWidth / kColumnGroup; run += kRuns) {
      const int column = run * kColumnGroup + lane % 4 * 8;
      const auto runs = make_pack<2 * kRuns>([&](int i) { return run_of(sums + 4 * (run + i / 2), i % 2); });
      out.store(Patch<2, kRuns, 8>{{rows[0], rows[8]}, shared.jobs[slot].column_tile * kWidth + column, runs},
                shared.job_lines[slot] + column, carry);
    }
  }
};

// A kBare kernel has no epilogue, whose mere presence costs a 16-bit layer 2%.
template <typename Block, bool kBare, typename T>
__global__ void __launch_bounds__(Block::kThreads, 1)
    hopper_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Rows features,
                  const __grid_constant__ PackedWeights weights, const __grid_constant__ Output<T> given_out,
                  const __grid_constant__ Carry given_carry, int tiles, int* claimed) {
#if GEOMOPS_HAS_WGMMA
  extern __shared__ __align__(1024) char hopper_memory[];
  const Block block{*reinterpret_cast<typename Block::Shared*>(hopper_memory), plan, weights};
  const Output<T> out = kBare ? given_out.bare() : given_out;
  const Carry carry = sizeof(T) == 4 ? given_carry : Carry{};
  if (threadIdx.x == 0) block.initialise();
  __syncthreads();
  begin_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp < Block::kMultipliers) {
    if constexpr (Block::kLendsRegisters) ptx::grow_registers_to<208>();
    block.multiply(warp / 4, out, carry);
  } else {
    if constexpr (Block::kLendsRegisters) ptx::shrink_registers_to<88>();
    if (warp < Block::kScheduler) {
      block.gather(warp - Block::kMultipliers, features, out, carry);
    } else if (threadIdx.x % kWarpSize == 0) {
      const bool relays = Block::kRelays && warp > Block::kScheduler;
      relays ? block.relay() : block.schedule(tiles, claimed, out);
    }
  }
#else
  __trap();
#endif
}

}  // namespace detail

// 16-bit types take one group of taps.
template <typename Product, typename Tile, typename T>
void forward_hopper(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plans& plans) {
  using Block = detail::HopperBlock<Product, Tile>;
  static_assert(sizeof(typename Block::Shared) <= 227 << 10);
  const Packing<T> weights(on, problem, Tile::kWidth, round_up(features.granules, kSlab), Product::kLayout);
  const int tiles = checked_count(int64_t{ceil_div(problem.table.rows, Block::kRows)} * weights.tiles, "tiles");
  const Grid grid{std::min(tiles, chip(on).multiprocessors), Block::kThreads, sizeof(typename Block::Shared)};
  const Output<T> out(problem, weights);
  const PackedWeights& packed = weights;
  for_each_group(on, problem, plans, [&](const Plan& plan, int group, const Carry& carry) {
    const auto start = [&](auto bare) {
      launch<detail::hopper_kernel<Block, decltype(bare)::value, T>>(on, grid, plan, features, packed, out, carry,
                                                                     tiles, packed.counters + group);
    };
    out.has_epilogue() ? start(std::false_type{}) : start(std::bool_constant<sizeof(T) == 2>{});
  });
}

}  // namespace geomops::conv
