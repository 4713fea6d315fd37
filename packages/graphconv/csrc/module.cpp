#include "geomops/bind/module.h"

#include "geomops/group/should_sort.h"
#include "graph.h"

PYBIND11_MODULE(_native, module) {
  using namespace geomops::graphconv;
  geomops::bind::initialise(module);
  GEOMOPS_DEF(module, Sorting, sort_edges, "edges", "verts", "direction", "weighted", "hops");
  GEOMOPS_DEF(module, Sums, neighbour_sum, "input", "edges", "layout", "reversed_layout", "weights", "base",
              "direction", "longest", "mean");
  GEOMOPS_DEF(module, Dots, edge_dots, "receivers", "senders", "edges", "direction");
  module.def("should_sort", [](int cuda_index, int64_t terms, int64_t verts, int64_t channels) {
    return geomops::should_sort({cuda_index}, terms, verts, channels);
  });
  module.def("cluster_hops", [](int cuda_index, int64_t verts, int64_t row_bytes) {
    return cluster_hops({cuda_index}, verts, row_bytes);
  });
}
