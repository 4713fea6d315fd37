// A warpgroup's product over one stage of forward_hopper.cuh: a band's 64 gathered rows of 128 bytes, swizzled, times
// one or two slabs of packed weights. Each waits for its own products: meanwhile the other bands keep the tensor cores
// busy.
#pragma once

#include "geomops/conv/packing.cuh"
#include "geomops/ptx/ldmatrix.cuh"
#include "geomops/ptx/wgmma.cuh"

namespace geomops::conv {

constexpr int kStageDepth = 2 * kSlab;                                // granules of a row in one stage
constexpr int kStepBytes = 32, kSlabBytes = kSlab * sizeof(Granule);  // of a line

// 16-bit types. wgmma reads both operands from shared memory, so a proxy fence must have followed the copies.
template <typename T_>
struct HalfStage {
  using T = T_;
  static constexpr SlabLayout kLayout = SlabLayout::lines;

  template <int kBlocks>
  __device__ static void add(float (&sums)[kBlocks][4], const Granule* rows, const Granule* weights, int slabs) {
    const uint64_t a = ptx::describe_operand<128>(rows), b = ptx::describe_operand<64>(weights);
    const auto add_slab = [&](int slab) {
      ptx::begin_products();
#pragma unroll
      for (int bytes = 0; bytes < kSlabBytes; bytes += kStepBytes) {
        ptx::wgmma<T, false>(sums, ptx::advance_operand(a, slab * kSlabBytes + bytes),
                             ptx::advance_operand(b, slab * kSlabBytes * 8 * kBlocks + bytes));
      }
      ptx::commit_products();
    };
    add_slab(0);
    if (slabs > 1) add_slab(1);
    ptx::wait_for_products<0>();
    ptx::pin(sums);
  }
};

// This warp's 16 rows, for one step of 8 floats.
__device__ __forceinline__ Pack<float, 4> load_step(const Granule* rows, int step) {
  const int lane = threadIdx.x % kWarpSize, row = threadIdx.x / kWarpSize % 4 * 16 + lane % 16;
  uint32_t words[4];
  ptx::load_matrices(words, rows + row * kStageDepth + ((2 * step + lane / 16) ^ lane % 8));
  return make_pack<4>([&](int i) { return bit_cast<float>(words[i]); });
}

// TF32. Rows pass through registers to be rounded, since wgmma itself would truncate them.
struct Tf32Stage {
  using T = float;
  static constexpr SlabLayout kLayout = SlabLayout::tf32_lines;

  template <int kBlocks>
  __device__ static void add(float (&sums)[kBlocks][4], const Granule* rows, const Granule* weights, int slabs) {
    constexpr int kAtOnce = kBlocks > 16 ? 2 : 1;  // the blocks of narrower tiles have no registers to spare
    const uint64_t b = ptx::describe_operand<64>(weights);
#pragma unroll
    for (int first = 0; first < 4; first += kAtOnce) {
      if (first == 2 && slabs == 1) break;
      uint32_t a[kAtOnce][4];
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const Pack<float, 4> values = load_step(rows, first + step);
#pragma unroll
        for (int i = 0; i < 4; ++i) a[step][i] = ptx::round_to_tf32(values[i]);
      }
      ptx::begin_products();
#pragma unroll
      for (int step = first; step < first + kAtOnce; ++step) {
        ptx::wgmma_tf32<true>(sums, a[step - first],
                              ptx::advance_operand(b, step / 2 * kSlabBytes * 8 * kBlocks + step % 2 * kStepBytes));
      }
      ptx::commit_products();
      ptx::wait_for_products<0>();
      ptx::pin(sums);
    }
  }
};

// float32, as split.cuh describes. Rows are split in registers, and weights when they are packed.
struct SplitStage {
  using T = float;
  static constexpr SlabLayout kLayout = SlabLayout::split_lines;

  // Wide tiles have the registers to multiply a whole stage at once, which halves the waits and the additions.
  template <int kBlocks>
  __device__ static void add(float (&sums)[kBlocks][4], const Granule* rows, const Granule* weights, int slabs) {
    const uint64_t b = ptx::describe_operand<64>(weights);
    const auto nothing = [] {};
    if (kBlocks > 8 && slabs == 2) return add_steps(sums, load_steps<4>(rows, 0), b, 0, nothing);
    auto values = load_steps<2>(rows, 0);
    if constexpr (kBlocks > 8) return add_steps(sums, values, b, 0, nothing);
    add_steps(sums, values, b, 0, [&] { values = load_steps<2>(rows, 2); });
    if (slabs == 2) add_steps(sums, values, b, 2, nothing);
  }

 private:
  template <int kSteps>
  __device__ static auto load_steps(const Granule* rows, int first) {
    return make_pack<kSteps>([&](int step) { return load_step(rows, first + step); });
  }

  // meanwhile() runs while the tensor cores work.
  template <int kBlocks, int kSteps, typename Meanwhile>
  __device__ static void add_steps(float (&sums)[kBlocks][4], const Pack<Pack<float, 4>, kSteps>& values, uint64_t b,
                                   int first, const Meanwhile& meanwhile) {
    constexpr int kPartBytes = kSlabBytes * 8 * kBlocks;
    Split<4> a[kSteps];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) a[i / 4].set(i % 4, values[i / 4][i % 4]);
    float terms[kBlocks][4];
    ptx::begin_products();
    split_wgmma(terms, a, [&](int step, int low) {
      return ptx::advance_operand(b, (first + step - step % 2 + low) * kPartBytes + step % 2 * kStepBytes);
    });
    ptx::commit_products();
    meanwhile();
    ptx::wait_for_products<0>();
    ptx::pin(terms);
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) sums[i / 4][i % 4] += terms[i / 4][i % 4];
  }
};

}  // namespace geomops::conv
