#include "geomops/core/parallel_for.h"
#include "graph.h"

namespace geomops::graphconv {
namespace {

template <typename T>
struct EdgeDot {
  Matrix<const T> receivers, senders;
  Edges edges;
  int channels;
  T* out;

  // The part of an edge's result that comes from every step-th channel.
  GEOMOPS_HD Wide<T> part(int edge, int first, int step) const {
    Wide<T> sum = 0;
    for (int term = edge * edges.terms_per_edge(); term < (edge + 1) * edges.terms_per_edge(); ++term) {
      const int receiver = edges.receiver(term), sender = edges.sender(term);
      for (int channel = first; channel < channels; channel += step) {
        sum += widen(receivers(receiver, channel)) * widen(senders(sender, channel));
      }
    }
    return sum;
  }
};

#ifdef __CUDACC__

constexpr int kThreads = 256;

// An edge is shared by `lanes` neighbouring lanes of a warp, a power of two, which add their parts by shuffles.
template <typename T>
__global__ void __launch_bounds__(kThreads) edge_dots_kernel(const __grid_constant__ EdgeDot<T> dot) {
  begin_kernel();
  const int lanes = blockDim.x, edge = blockIdx.x * blockDim.y + threadIdx.y;
  const bool exists = edge < dot.edges.count;
  Wide<T> sum = exists ? dot.part(edge, threadIdx.x, lanes) : 0;
  for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (exists && threadIdx.x == 0) dot.out[edge] = T(sum);
}

template <typename T>
void run(const Cuda& on, const EdgeDot<T>& dot) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes * 4 < dot.channels) lanes *= 2;
  launch<edge_dots_kernel<T>>(on, {ceil_div(dot.edges.count, kThreads / lanes), dim3(lanes, kThreads / lanes)}, dot);
}

#else

template <typename T>
void run(const Cpu& on, const EdgeDot<T>& dot) {
  for_items(on, Ranges(on, dot.edges.count, dot.channels),
            [=](int64_t edge) { dot.out[edge] = T(dot.part(edge, 0, 1)); });
}

#endif

}  // namespace

template <typename Backend>
Tensor Dots<Backend>::edge_dots(const Backend& on, const Tensor& receivers, const Tensor& senders, const Tensor& edges,
                                int direction) {
  require_axes(receivers, "receivers", 2);
  require_like(senders, "senders", receivers.dtype, receivers.shape);
  const int channels = checked_count(receivers.columns(), "channels");
  const Edges graph(edges, receivers.rows(), direction);
  return dispatch_floating(receivers.dtype, "receivers", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, receivers.dtype, {graph.count});
    run(on, EdgeDot<T>{receivers.matrix<const T>(), senders.matrix<const T>(), graph, channels, out.as<T>()});
    return out;
  });
}

template struct Dots<Backend>;

}  // namespace geomops::graphconv
