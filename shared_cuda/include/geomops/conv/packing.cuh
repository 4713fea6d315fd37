// Weights repacked, at every call, into the very bytes that a kernel wants in shared memory or registers. One small
// launch thereby takes care of strides, casts, transposition, flipping and padding, and main loops only copy.
//
// Outputs are cut into tiles of `width` columns, and a tile is a run of slabs down the depth (tap, then input channel).
// Within a slab, outputs are permuted so that the sums which tensor cores leave with one lane are adjacent outputs:
// results go to memory straight from registers.
#pragma once

#include "geomops/conv/operands.cuh"
#include "geomops/conv/split.cuh"

namespace geomops::conv {

constexpr int kColumnGroup = 32;

enum class SlabLayout {
  lines,        // a line for each output: see in_slab()
  tf32_lines,   // the same, rounded
  split_lines,  // the same twice over: the high parts, then the low
  floats,       // [16 inputs][32 outputs], for each 32 outputs
  fragments,    // four of mma's first operands, a granule a lane: two sets of 16 outputs by two steps of depth
};

constexpr int parts_of(SlabLayout layout) { return layout == SlabLayout::split_lines ? 2 : 1; }

struct PackedWeights {
  Granule* data;
  float2* lines;  // the epilogue's slope and offset for each output, padded to whole tiles, or null
  int* counters;  // four that start at zero, for handing out work
  int width, tiles, granules_per_tap, slabs, slab_size;

  __device__ const Granule* slab(int tile, int slab) const { return data + (int64_t{tile} * slabs + slab) * slab_size; }
};

namespace detail {

constexpr int kPackThreads = kColumnGroup * kSlab;

// A block makes 32 lines of one slab. A warp reads along whichever axis of the weights is contiguous.
template <typename T, typename Operand>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(Table table, Weights weight, const __grid_constant__ Epilogue epilogue, PackedWeights packed,
                SlabLayout layout) {
  begin_kernel();
  const bool along_outputs = weight.strides[2] <= weight.strides[1];
  const int in_group = along_outputs ? threadIdx.x % kColumnGroup : threadIdx.x / kSlab;
  const int granule = along_outputs ? threadIdx.x / kColumnGroup : threadIdx.x % kSlab;
  const int slab = blockIdx.x % packed.slabs, output = blockIdx.x / packed.slabs * kColumnGroup + in_group;
  const int depth = slab * kSlab + granule, tap = depth / packed.granules_per_tap;
  const int first = depth % packed.granules_per_tap * kPerGranule<Operand>;
  auto values = make_pack<kPerGranule<Operand>>([&](int i) {
    const bool inside = tap < table.taps && first + i < weight.inputs && output < weight.outputs;
    return static_cast<Operand>(inside ? weight.get<T>(table.weight_tap(tap), first + i, output) : T{});
  });
  if constexpr (std::is_same_v<T, float>) {
    if (layout == SlabLayout::tf32_lines)
      values = make_pack<4>([&](int i) { return bit_cast<float>(ptx::round_to_tf32(values[i])); });
  }
  auto* const target = const_cast<Granule*>(packed.slab(output / packed.width, slab));
  const auto words = bit_cast<Pack<uint32_t, 4>>(values);
  if (layout == SlabLayout::floats) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int at = (output % packed.width - in_group) * 16 + (granule * 4 + word) * kColumnGroup + in_group;
      reinterpret_cast<uint32_t*>(target)[at] = words[word];
    }
  } else if (layout == SlabLayout::fragments) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int fragment = (in_group & 2) + word / 2, lane = in_group / 4 * 4 + granule;
      reinterpret_cast<uint32_t*>(target + fragment * kWarpSize + lane)[word % 2 * 2 + in_group % 2] = words[word];
    }
  } else {
    const int line = output % packed.width - in_group + in_group % 8 / 2 * 8 + in_group / 8 * 2 + in_group % 2;
    Granule* const place = target + in_slab(line, granule);
    if (layout == SlabLayout::split_lines) {
      Split<4> parts;
#pragma unroll
      for (int i = 0; i < 4; ++i) parts.set(i, bit_cast<float>(words[i]));
      *place = bit_cast<Granule>(parts.high), place[packed.width * kSlab] = bit_cast<Granule>(parts.low);
    } else {
      *place = bit_cast<Granule>(values);
    }
  }
  if (depth == 0 && packed.lines) {
    const auto line = epilogue.line<T>(min(output, weight.outputs - 1));
    packed.lines[output] = {line.slope, line.offset};
  }
  if (depth == 0 && output == 0) *reinterpret_cast<Granule*>(packed.counters) = {};
}

}  // namespace detail

// The weights as Operand, and their memory. `width` is a multiple of 32, and `granules_per_tap` holds the inputs.
template <typename Operand>
class Packing : public PackedWeights {
 public:
  template <typename T>
  Packing(const Cuda& on, const Forward<T>& problem, int width, int granules_per_tap, SlabLayout layout) {
    const int depth = checked_count(int64_t{problem.table.taps} * granules_per_tap, "taps times input channels");
    this->width = width, this->granules_per_tap = granules_per_tap;
    tiles = ceil_div(problem.weight.outputs, width), slabs = ceil_div(depth, kSlab);
    slab_size = parts_of(layout) * width * kSlab;
    const int64_t columns = int64_t{tiles} * width, granules = int64_t{tiles} * slabs * slab_size;
    memory_ = Scratch<Granule>(on, granules + 1 + columns / kPerGranule<float2>);
    data = memory_.data(), counters = reinterpret_cast<int*>(data + granules);
    lines = problem.epilogue.has_line() ? reinterpret_cast<float2*>(data + granules + 1) : nullptr;
    launch<detail::pack_kernel<T, Operand>>(on, {columns / kColumnGroup * slabs, detail::kPackThreads}, problem.table,
                                            problem.weight, problem.epilogue, static_cast<const PackedWeights&>(*this),
                                            layout);
  }

 private:
  Scratch<Granule> memory_;
};

}  // namespace geomops::conv
