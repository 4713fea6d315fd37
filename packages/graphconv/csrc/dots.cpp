#include "geomops/core/sum_channels.h"
#include "graph.h"

namespace geomops::graphconv {
namespace {

template <typename T>
struct EdgeDot {
  Matrix<const T> receivers, senders;
  Edges edges;
  int channels;
  T* out;

  GEOMOPS_HD Pack<Wide<T>, 1> part(int edge, int first, int step) const {
    Wide<T> sum = 0;
    for (int term = edge * edges.terms_per_edge(); term < (edge + 1) * edges.terms_per_edge(); ++term) {
      const int receiver = edges.receiver(term), sender = edges.sender(term);
      for (int channel = first; channel < channels; channel += step) {
        sum += widen(receivers(receiver, channel)) * widen(senders(sender, channel));
      }
    }
    return {sum};
  }
  GEOMOPS_HD void store(int edge, Pack<Wide<T>, 1> sum) const { out[edge] = T(sum[0]); }
};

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
    sum_channels(on, graph.count, channels,
                 EdgeDot<T>{receivers.matrix<const T>(), senders.matrix<const T>(), graph, channels, out.as<T>()});
    return out;
  });
}

template struct Dots<Backend>;

}  // namespace geomops::graphconv
