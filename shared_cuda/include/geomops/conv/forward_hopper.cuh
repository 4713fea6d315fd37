// The gather-GEMM for 16-bit types on sm_90a. One block stays on each multiprocessor and takes tiles of kBands bands by
// kWidth outputs, heaviest first. Its warps have three roles, joined by two rings in shared memory:
//
//   scheduler   one thread. Claims a tile and queues a job for each of its taps, with that tap's input rows, and a
//               last one with its output rows.
//   gatherers   kGatherers warps. For each job, they fill stages of 64 channels: rows by cp.async, with zeros for
//   absent
//               ones, and weights by one bulk copy.
//   multipliers a warpgroup a band. Each runs wgmma on the stages whose tap its band has, and stores its sums.
//
// The rings run on across taps and tiles, so none of the three dependent loads (mask, entry, row) is ever waited for.
// What cp.async writes, wgmma reads with no proxy fence between, as in NVIDIA's own kernels: that fence is a full
// memory barrier.
#pragma once

#include "geomops/conv/packing.cuh"
#include "geomops/conv/plan.cuh"
#include "geomops/ptx/cp_async.cuh"
#include "geomops/ptx/mbarrier.cuh"
#include "geomops/ptx/wgmma.cuh"

namespace geomops::conv {
namespace detail {

template <int kSlots>
struct RingBarriers {
  ptx::Barrier filled[kSlots], emptied[kSlots];
};

// One thread's place in a ring.
template <int kSlots>
class RingCursor {
 public:
  int slot = 0;

  __device__ explicit RingCursor(RingBarriers<kSlots>& barriers) : barriers_(barriers) {}

  __device__ ptx::Barrier& filled() const { return barriers_.filled[slot]; }
  __device__ void wait_until_filled() const { filled().wait(lap_); }
  __device__ void wait_until_emptied() const { barriers_.emptied[slot].wait(lap_ ^ 1); }
  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap_ ^= 1;
  }
  // Moves on from a slot, and arrives for it if this thread is one that its barrier counts.
  __device__ void release(bool counted = true) {
    if (counted) barriers_.emptied[slot].arrive();
    advance();
  }

 private:
  RingBarriers<kSlots>& barriers_;
  uint32_t lap_ = 0;
};

template <typename T, int kBands, int kWidth, int kGatherers>
struct HopperBlock {
  static constexpr int kRows = kBands * kBand, kMultipliers = 4 * kBands,
                       kThreads = (kMultipliers + kGatherers + 1) * kWarpSize;
  static constexpr int kDepth = 2 * kSlab;  // granules of a row in one stage
  static constexpr int kStageBytes = (kRows + kWidth) * kDepth * sizeof(Granule);
  static constexpr int kStages = (212 << 10) / kStageBytes, kJobs = kStages + 4;
  static constexpr int kShare = 16;
  static constexpr int kStop = -1;

  struct alignas(16) Job {
    int tap;  // plan.taps to store the tile, or kStop
    int column_tile;
    uint32_t bands;  // those that have this tap
  };

  struct Stage {
    Granule rows[kRows][kDepth], weights[kWidth * kDepth];
  };

  struct Shared {
    Stage stages[kStages];
    int job_rows[kJobs][kRows];
    Job jobs[kJobs];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<kJobs> job_barriers;
  };

  Shared& shared;
  const Plan& plan;
  const PackedWeights& weights;

  __device__ void initialise() const {
    for (auto& each : shared.stage_barriers.filled) each.initialise(kGatherers * kWarpSize + 1);
    for (auto& each : shared.stage_barriers.emptied) each.initialise(kMultipliers);
    for (auto& each : shared.job_barriers.filled) each.initialise(1);
    for (auto& each : shared.job_barriers.emptied) each.initialise((kMultipliers + kGatherers) * kWarpSize);
    ptx::fence_shared_for_async();
  }

  __device__ void schedule(int tiles) const {
    RingCursor jobs(shared.job_barriers);
    for (int tile = blockIdx.x; tile < tiles; tile = gridDim.x + atomicAdd(weights.counters, 1)) {
      const int first = tile / weights.tiles * kRows, column_tile = tile % weights.tiles;
      const auto queue = [&](int tap, uint32_t bands) {
        jobs.wait_until_emptied();
        shared.jobs[jobs.slot] = {tap, column_tile, bands};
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

  // The warps take shares of 16 rows in turn. Eight lanes copy a row's 128 bytes, and have four adjacent rows of a
  // share.
  __device__ void gather(int warp, const Rows& features) const {
    RingCursor jobs(shared.job_barriers);
    RingCursor stages(shared.stage_barriers);
    constexpr int kTurnRows = kGatherers * kShare, kTurns = ceil_div(kRows, kTurnRows);
    const int lane = threadIdx.x % kWarpSize, column = lane % kDepth, first_row = warp * kShare + lane / kDepth * 4;
    for (;; jobs.release()) {
      jobs.wait_until_filled();
      const Job job = shared.jobs[jobs.slot];
      if (job.tap == kStop) break;
      if (job.tap == plan.taps) continue;
      const Granule* const slabs = weights.slab(job.column_tile, job.tap * (weights.granules_per_tap / kSlab));
#pragma unroll 1
      for (int done = 0; done < weights.granules_per_tap; done += kDepth, stages.advance()) {
        auto& stage = shared.stages[stages.slot];
        const int depth = min(kDepth, weights.granules_per_tap - done), granule = done + column;
        stages.wait_until_emptied();
        if (warp == kGatherers - 1 && lane == 0) {
          stages.filled().arrive_with_bulk_copy(stage.weights, slabs + int64_t{done} * kWidth,
                                                depth * kWidth * sizeof(Granule));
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

  __device__ void multiply(int band, const Output<T>& out) const {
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
          stages.wait_until_filled();
          if (job.bands >> band & 1) add_stage(sums, shared.stages[stages.slot], band, left > kSlab);
          __syncwarp();
          stages.release(threadIdx.x % kWarpSize == 0);  // a warp's products end together
        }
      }
      store(sums, shared.job_rows[jobs.slot] + band * kBand, job.column_tile, out);
      jobs.release();
    }
  }

 private:
  // Waits for its own products: meanwhile the other bands keep the tensor cores busy.
  __device__ static void add_stage(float (&sums)[kWidth / 8][4], const Stage& stage, int band, bool both_slabs) {
    const uint64_t rows = ptx::describe_operand<128>(stage.rows[band * kBand]);
    const uint64_t lines = ptx::describe_operand<64>(stage.weights);
    const auto add_slab = [&](int slab) {
      ptx::begin_products();
#pragma unroll
      for (int bytes = 0; bytes < 64; bytes += 32) {
        ptx::wgmma<T, false>(sums, ptx::advance_operand(rows, slab * 64 + bytes),
                             ptx::advance_operand(lines, slab * 64 * kWidth + bytes));
      }
      ptx::commit_products();
    };
    add_slab(0);
    if (both_slabs) add_slab(1);
    ptx::wait_for_products<0>();
    ptx::pin(sums);
  }

  __device__ static void store(float (&sums)[kWidth / 8][4], const int* rows, int column_tile, const Output<T>& out) {
    const int warp = threadIdx.x / kWarpSize % 4, lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows[16 * warp + 8 * half + lane / 4];
#pragma unroll
      for (int column = 0; column < kWidth; column += kColumnGroup) {
        out.store(row, column_tile * kWidth + column + lane % 4 * 8, sums + column / 8, half);
      }
    }
  }
};

template <typename Block, typename T>
__global__ void __launch_bounds__(Block::kThreads, 1)
    hopper_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Rows features,
                  const __grid_constant__ PackedWeights weights, const __grid_constant__ Output<T> out, int tiles) {
#if GEOMOPS_HAS_WGMMA
  extern __shared__ __align__(1024) char hopper_memory[];
  const Block block{*reinterpret_cast<typename Block::Shared*>(hopper_memory), plan, weights};
  if (threadIdx.x == 0) block.initialise();
  __syncthreads();
  begin_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp < Block::kMultipliers) {
    block.multiply(warp / 4, out);
  } else if (warp < Block::kThreads / kWarpSize - 1) {
    block.gather(warp - Block::kMultipliers, features);
  } else if (threadIdx.x % kWarpSize == 0) {
    block.schedule(tiles);
  }
#endif
}

}  // namespace detail

template <int kBands, int kWidth, int kGatherers, typename T>
void forward_hopper(const Cuda& on, const Forward<T>& problem, const Rows& features, const Plan& plan) {
  using Block = detail::HopperBlock<T, kBands, kWidth, kGatherers>;
  const Packing weights(on, problem, kWidth, round_up(features.granules, kSlab));
  const int tiles = checked_count(int64_t{ceil_div(problem.table.rows, Block::kRows)} * weights.tiles, "tiles");
  const Grid grid{std::min(tiles, chip(on).multiprocessors), Block::kThreads, sizeof(typename Block::Shared)};
  launch<detail::hopper_kernel<Block, T>>(on, grid, plan, features, static_cast<const PackedWeights&>(weights),
                                          Output<T>{problem.out.data, weights.bias, problem.weight.outputs}, tiles);
}

}  // namespace geomops::conv
