#include "geomops/bind/module.h"

#include "geomops/group/should_sort.h"
#include "graph.h"

PYBIND11_MODULE(_native, module) {
  using namespace geomops::graphconv;
  geomops::bind::initialise(module);
  GEOMOPS_DEF(module, Sorting, sort_edges, "edges", "verts", "direction", "weighted");
  GEOMOPS_DEF(module, Sums, neighbour_sum, "input", "edges", "layout", "weights", "base", "direction", "mean");
  GEOMOPS_DEF(module, Dots, edge_dots, "receivers", "senders", "edges", "direction");
  module.def("should_sort", [](int cuda_index, int64_t terms, int64_t verts, int64_t channels, bool deterministic) {
    return geomops::should_sort({cuda_index}, terms, verts, channels, deterministic);
  });
}
