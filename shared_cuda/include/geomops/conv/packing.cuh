// Weights repacked, at every call, into the very bytes that a kernel wants in shared memory or registers. One small
// launch thereby takes care of strides, casts, transposition, flipping and padding, and main loops only copy.
//
// Outputs are cut into tiles of `width` columns, and a tile is a run of slabs down the depth (tap, then input channel).
// Within a slab, outputs are permuted so that the sums which tensor cores leave with one lane are adjacent outputs:
// results go to memory straight from registers.
#pragma once

#include "geomops/conv/operands.cuh"
#include "geomops/ptx/mma.cuh"

namespace geomops::conv {

constexpr int kColumnGroup = 32;

enum class SlabLayout {
  lines,       // a line for each output: see in_slab()
  tf32_lines,  // the same, rounded
  floats,      // [16 inputs][32 outputs], for each 32 outputs
  fragments,   // four of mma's first operands, a granule a lane: two sets of 16 outputs by two steps of depth
};

struct PackedWeights {
  Granule* data;
  float* bias;    // padded to whole tiles, or null
  int* counters;  // four that start at zero, for handing out work
  int width, tiles, granules_per_tap, slabs;

  __device__ const Granule* slab(int tile, int slab) const {
    return data + (int64_t{tile} * slabs + slab) * (width * kSlab);
  }
};

namespace detail {

constexpr int kPackThreads = kColumnGroup * kSlab;

// A block makes 32 lines of one slab. A warp reads along whichever axis of the weights is contiguous.
template <typename T>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(Table table, Weights weight, Weights bias, PackedWeights packed, SlabLayout layout) {
  begin_kernel();
  const bool along_outputs = weight.strides[2] <= weight.strides[1];
  const int in_group = along_outputs ? threadIdx.x % kColumnGroup : threadIdx.x / kSlab;
  const int granule = along_outputs ? threadIdx.x / kColumnGroup : threadIdx.x % kSlab;
  const int slab = blockIdx.x % packed.slabs, output = blockIdx.x / packed.slabs * kColumnGroup + in_group;
  const int depth = slab * kSlab + granule, tap = depth / packed.granules_per_tap;
  const int first = depth % packed.granules_per_tap * kPerGranule<T>;
  auto values = make_pack<kPerGranule<T>>([&](int i) {
    const bool inside = tap < table.taps && first + i < weight.inputs && output < weight.outputs;
    return inside ? weight.get<T>(table.weight_tap(tap), first + i, output) : T{};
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
    target[in_slab(line, granule)] = bit_cast<Granule>(values);
  }
  if (depth == 0 && packed.bias) packed.bias[output] = output < bias.outputs ? widen(bias.get<T>(0, 0, output)) : 0;
  if (depth == 0 && output == 0) *reinterpret_cast<Granule*>(packed.counters) = {};
}

}  // namespace detail

// Owns the packed weights. `width` is a multiple of 32, and `granules_per_tap` holds the inputs.
class Packing : public PackedWeights {
 public:
  template <typename T>
  Packing(const Cuda& on, const Forward<T>& problem, int width, int granules_per_tap,
          SlabLayout layout = SlabLayout::lines) {
    const int depth = checked_count(int64_t{problem.table.taps} * granules_per_tap, "taps times input channels");
    this->width = width, this->granules_per_tap = granules_per_tap;
    tiles = ceil_div(problem.weight.outputs, width), slabs = ceil_div(depth, kSlab);
    const int64_t columns = int64_t{tiles} * width, granules = columns * slabs * kSlab;
    memory_ = Scratch<Granule>(on, granules + columns / kPerGranule<float> + 1);
    data = memory_.data(), counters = reinterpret_cast<int*>(data + granules);
    bias = problem.bias.data ? reinterpret_cast<float*>(data + granules + 1) : nullptr;
    launch<detail::pack_kernel<T>>(on, {granules / detail::kPackThreads, detail::kPackThreads}, problem.table,
                                   problem.weight, problem.bias, static_cast<const PackedWeights&>(*this), layout);
  }

 private:
  Scratch<Granule> memory_;
};

template <typename T>
struct Output {
  T* data;
  const float* bias;
  int columns;

  // Adds the bias to N adjacent outputs of a row, rounds and writes them. Row -1 is padding.
  template <int N>
  __device__ void store(int row, int first, Pack<float, N> sums) const {
    if (row < 0 || first >= columns) return;
    if (bias) {
      const auto added = *reinterpret_cast<const Pack<float, N>*>(bias + first);
      sums = make_pack<N>([&](int i) { return sums[i] + added[i]; });
    }
    const auto values = make_pack<N>([&](int i) { return T(sums[i]); });
    T* const target = data + int64_t{row} * columns + first;
    if (columns % N == 0) return PackedColumns<N>{0}.store(Matrix<T>{target}, 0, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < columns - first) target[i] = values[i];
    }
  }

  // The same for the upper or lower row of a lane's sums over four blocks of eight lines.
  __device__ void store(int row, int first, const float (*blocks)[4], int lower) const {
    store(row, first, make_pack<8>([&](int i) { return blocks[i / 2][2 * lower + i % 2]; }));
  }
};

}  // namespace geomops::conv
