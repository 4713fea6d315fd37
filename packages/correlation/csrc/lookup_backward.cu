// The gradients of both maps, for all calls of a block at once.
//
// The windows of a pixel's successive calls mostly cover the same cells. So a block takes a tile of 64 pixels
// and first sums the gradient of their taps over all calls, as a matrix of pixels by cells in shared memory. It then
// multiplies that by the cells' features for the pixels' gradient, and its transpose by the pixels' features for the
// cells'. The products, and the atomics that the second needs, are thus paid once and not at every call.
//
// Cells come in chunks. Only chunks that a window reaches are visited, and only cells with a weight are multiplied, so
// flow with no order in it costs a constant factor more. In the products each warp takes 32 channels.
#include "geomops/core/parallel_for.h"
#include "geomops/core/tensor.h"
#include "lookup/accumulator.cuh"
#include "lookup/weights.cuh"

namespace geomops::correlation::lookup {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kBlockChannels = kWarps * kChannelMultiple;
constexpr int kRowTiles = 4, kRows = 16 * kRowTiles, kDepth = 8;  // of a warp's product, and of one step of it
constexpr int kChunkWidth = 32;                                   // at most, if the rows are more than a few

// A row or column of the weights: where it starts, and which pixel or cell of the image it is, or -1.
struct alignas(8) Line {
  int offset, index;
};

template <typename W>
struct Shared : WeightLayout<W> {
  W weights[Tile::kPixels * WeightLayout<W>::kPitch];
  Line pixels[Tile::kPixels], cells[round_up(WeightLayout<W>::kCells, kRows)];
  Extent extents[kThreads];
  Box reaches[kWarps];
  Onward onwards[kWarps];
  unsigned weighted[kWarps];
};

// Lane 4g + t holds rows g and g + 8 of each tile, and channels 4t to 4t + 3 of both halves of the warp's 32.
template <typename W>
struct Sums {
  W values[kRowTiles][4][4] = {};  // tile, channel, then as in mma

  // Calls use(row, channel, four sums).
  template <typename Use>
  __device__ void for_each(const Use& use) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const auto& tile = values[m];
        use(16 * m + 8 * (k / 2) + g, 16 * (k % 2) + 4 * t,
            Vector<W, 4>{tile[0][k], tile[1][k], tile[2][k], tile[3][k]});
      }
    }
  }
};

// The features that a warp's product runs over, from its first channel.
template <typename T>
struct Source {
  const Features<const T>& map;
  int image, channel;

  // Four features as whole registers. The compiler would take 16-bit values apart at once, and so wait for them.
  using Words = Vector<uint32_t, sizeof(T)>;

  __device__ Words load(const Line& line, int offset) const {
    const T* first = map.at(image, 0, channel + offset) + int64_t{line.index} * map.cell_stride;
    return line.index < 0 ? Words{} : *reinterpret_cast<const Words*>(first);
  }
  static __device__ Wide<T> feature(const Words& words, int i) { return widen(bit_cast<Vector<T, 4>>(words)[i]); }
};

// A lane's share of kDepth terms: two lines of the weights, and four features of each.
template <typename T>
struct Step {
  int offsets[2];
  typename Source<T>::Words features[2];
};

template <Arithmetic kArithmetic, typename T>
__device__ __forceinline__ void add_step(Sums<float>& sums, const float* weights, const int (&offsets)[kRowTiles][2],
                                         int row_count, const Step<T>& step) {
  Tf32Operand<kArithmetic, 2> b[4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float feature = Source<T>::feature(step.features[i % 2], i / 2);
    if constexpr (sizeof(T) == 2) {
      b[i / 2].high[i % 2] = __float_as_uint(feature);  // TF32 holds it exactly
    } else {
      b[i / 2].set(i % 2, feature);
    }
  }
#pragma unroll
  for (int m = 0; m < kRowTiles; ++m) {
    if (16 * m >= row_count) break;
    Tf32Operand<kArithmetic, 4> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.set(i, weights[offsets[m][i % 2] + step.offsets[i / 2]]);
#pragma unroll
    for (int c = 0; c < 4; ++c) add_product<kArithmetic, 1>(sums.values[m][c], {a}, {b[c]});
  }
}

// The product of the weights at `rows` and `depth` with the features of `depth`. Both lists are padded to whole tiles.
// `kTransposed` only orders a step's terms, to suit the banks.
template <Arithmetic kArithmetic, bool kTransposed, typename T, typename W>
__device__ __forceinline__ Sums<W> multiply(const W* weights, const Line* rows, int row_count, const Line* depth,
                                            int depth_count, const Source<T>& source) {
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  int offsets[kRowTiles][2];
#pragma unroll
  for (int k = 0; k < 2 * kRowTiles; ++k) offsets[k / 2][k % 2] = rows[8 * k + g].offset;
  Sums<W> sums;
  if constexpr (kArithmetic == Arithmetic::kScalar) {
#pragma unroll 2
    for (int k = 0; k < depth_count; ++k) {
      const Line line = depth[k];
      const typename Source<T>::Words halves[2] = {source.load(line, 4 * t), source.load(line, 16 + 4 * t)};
#pragma unroll
      for (int row = 0; row < 2 * kRowTiles; ++row) {
        const W weight = weights[offsets[row / 2][row % 2] + line.offset];
#pragma unroll
        for (int c = 0; c < 8; ++c)
          sums.values[row / 2][c % 4][row % 2 * 2 + c / 4] += weight * source.feature(halves[c / 4], c % 4);
      }
    }
  } else {
    // A lane's four contiguous channels go to four mmas, as column g of each.
    const int channel = g / 2 * 4 + g % 2 * 16;
    const auto fetch = [&](int k) {
      const Line one = depth[k + (kTransposed ? 2 * t : t)], other = depth[k + (kTransposed ? 2 * t + 1 : t + 4)];
      return Step<T>{{one.offset, other.offset}, {source.load(one, channel), source.load(other, channel)}};
    };
    // One step of 16-bit features is over too soon to hide the next one's loads.
    constexpr int kAhead = sizeof(T) == 2 ? 2 : 1;
    Step<T> ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = fetch(i * kDepth);
#pragma unroll 1
    for (int k = 0; k < depth_count; k += kAhead * kDepth) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const Step<T> step = ahead[i];
        if (k + kAhead * kDepth < depth_count) ahead[i] = fetch(k + (kAhead + i) * kDepth);
        add_step<kArithmetic>(sums, weights, offsets, row_count, step);
      }
    }
  }
  return sums;
}

// Lists the chunk's cells that have a weight, and returns how many they are.
template <typename W>
__device__ __forceinline__ int list_cells(Shared<W>& shared, const Box& chunk, const Level& level) {
  const int column = threadIdx.x, warp = column / kWarpSize;
  bool has_weight = false;
  if (column < chunk.width() * chunk.height()) {
#pragma unroll 16
    for (int pixel = 0; pixel < Tile::kPixels; ++pixel)
      has_weight |= shared.weights[pixel * shared.kPitch + column] != 0;
  }
  const unsigned weighted = __ballot_sync(kAllLanes, has_weight);
  if (column % kWarpSize == 0) shared.weighted[warp] = weighted;
  __syncthreads();
  int count = 0, rank = __popc(weighted & ((1u << column % kWarpSize) - 1));
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) rank += count;
    count += __popc(shared.weighted[other]);
  }
  if (has_weight) {
    shared.cells[rank] = {column, level.cell(chunk.top + column / chunk.width(), chunk.left + column % chunk.width())};
  }
  if (column >= count && column < round_up(count, kRows)) shared.cells[column] = {shared.kZero, -1};
  __syncthreads();
  return count;
}

template <Arithmetic kArithmetic, typename T, typename W>
__device__ __forceinline__ void multiply_chunk(const Backward<T>& job, const Accumulator<W>& accumulator,
                                               const Shared<W>& shared, int cells, int image, int channel) {
  const Problem& problem = job.problem;
  const auto offset = [&](int count, const Line& line, int c) {
    return (int64_t{image} * count + line.index) * problem.channels + channel + c;
  };
  if (job.first_grad) {
    // No other thread adds to these elements, so their order is fixed.
    const Accumulator<W> own{job.first_grad};
    multiply<kArithmetic, false>(shared.weights, shared.pixels, Tile::kPixels, shared.cells, cells,
                                 Source<T>{job.maps.pyramid, image, channel})
        .for_each([&](int row, int c, const Vector<W, 4>& sums) {
          const Line& pixel = shared.pixels[row];
          if (pixel.index >= 0) own.add(offset(problem.padded_pixels(), pixel, c), sums);
        });
  }
  for (int first = 0; first < cells && job.pyramid_grad; first += kRows) {
    multiply<kArithmetic, true>(shared.weights, shared.cells + first, cells - first, shared.pixels, Tile::kPixels,
                                Source<T>{job.maps.first, image, channel})
        .for_each([&](int row, int c, const Vector<W, 4>& sums) {
          const Line& cell = shared.cells[first + row];
          if (cell.index >= 0) accumulator.add(offset(problem.pyramid.cells, cell, c), sums);
        });
  }
}

template <typename T, Arithmetic kArithmetic, bool kFlat, typename W = Wide<T>>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 8 ? 1 : 2)
    backward_kernel(const __grid_constant__ Backward<T> job, const __grid_constant__ Accumulator<W> accumulator) {
  extern __shared__ uint4 bytes[];
  Shared<W>& shared = *reinterpret_cast<Shared<W>*>(bytes);
  const Problem& problem = job.problem;
  const unsigned parts = ceil_div(problem.channels, kBlockChannels);
  const Tile tile(problem, blockIdx.x / parts);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int channel = blockIdx.x % parts * kBlockChannels + warp * kChannelMultiple;
  const int own = warp * kRowsOfWarp + lane % kRowsOfWarp;
  const int pixel = tile.pixel(problem, own);
  if (lane < kRowsOfWarp) shared.pixels[own] = {own * shared.kPitch, pixel};
  const WeightRow<T, kFlat> row(job, tile.image, pixel, shared.weights + own * shared.kPitch);
  begin_kernel();
  shared.extents[threadIdx.x] = row.extent();

  for (int number = 0; number < problem.patches(); ++number) {
    const Patch patch = problem.patch(number);
    const Level& level = problem.pyramid.levels[patch.level];
    Box reach = hull_in_warp(shared.extents[threadIdx.x].reach(patch, level));
    if (lane == 0) shared.reaches[warp] = reach;
    __syncthreads();
    reach = hull_in_warp(shared.reaches[lane % kWarps]);
    __syncthreads();
    if (reach.is_empty()) continue;
    const int across = ceil_div(reach.width(), max(kChunkWidth, shared.kCells / reach.height()));
    const int width = ceil_div(reach.width(), across), height = shared.kCells / width;

    for (int x = reach.left, y = reach.top; y < kFar;) {
      const Box chunk = Box{x, y, x + width, y + height} & reach;
      uint4* const rows = reinterpret_cast<uint4*>(shared.weights + warp * kRowsOfWarp * shared.kPitch);
      for (int k = lane; k < kRowsOfWarp * shared.kPitch * int{sizeof(W)} / 16; k += kWarpSize) rows[k] = {};
      __syncwarp();
      const Onward onward = row.add(patch, chunk);
      if (lane == 0) shared.onwards[warp] = onward;
      __syncthreads();
      x = least_in_warp(shared.onwards[lane % kWarps].x);
      if (x == kFar) x = reach.left, y = least_in_warp(shared.onwards[lane % kWarps].y);

      const int cells = list_cells(shared, chunk, level);
      if (cells > 0 && channel < problem.channels) {
        multiply_chunk<kArithmetic>(job, accumulator, shared, cells, tile.image, channel);
      }
      __syncthreads();
    }
  }
}

}  // namespace

template <typename T>
void add_gradients(const Cuda& on, const Backward<T>& job) {
  using W = Wide<T>;
  static_assert(sizeof(Shared<W>) <= kTuringSharedBytes);
  const Problem& problem = job.problem;
  const bool repeats = job.bound && job.pyramid_grad;
  const int64_t elements = repeats ? int64_t{problem.images} * problem.pyramid.cells * problem.channels : 0;
  const Scratch<unsigned long long> words(on, elements * Accumulator<W>::kWords);
  zero(on, words.data(), elements * Accumulator<W>::kWords);
  // A call gives a cell at most one term for each pixel, in up to four parts where patches meet.
  const Accumulator<W> accumulator{job.pyramid_grad, words.data(), job.bound, std::fabs(job.maps.scale),
                                   bit_width(uint64_t(problem.padded_pixels()) * job.calls)};
  const Grid grid{Tile::count(problem) * ceil_div(problem.channels, kBlockChannels), kThreads, sizeof(Shared<W>)};
  with_arithmetic<T, false>(on, job.maps.tf32, [&](auto arithmetic) {
    constexpr Arithmetic kArithmetic = decltype(arithmetic)::value;
    problem.flat ? launch<backward_kernel<T, kArithmetic, true>>(on, grid, job, accumulator)
                 : launch<backward_kernel<T, kArithmetic, false>>(on, grid, job, accumulator);
  });
  parallel_for(on, elements, accumulator);
}

template void add_gradients(const Cuda&, const Backward<Half>&);
template void add_gradients(const Cuda&, const Backward<BFloat16>&);
template void add_gradients(const Cuda&, const Backward<float>&);
template void add_gradients(const Cuda&, const Backward<double>&);

}  // namespace geomops::correlation::lookup
