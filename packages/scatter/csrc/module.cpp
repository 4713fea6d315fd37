#include "geomops/bind/module.h"

#include "reductions.h"
#include "voxels.h"

PYBIND11_MODULE(_native, module) {
  using namespace geomops::scatter;
  geomops::bind::initialise(module);
  GEOMOPS_DEF(module, Grouping, group_rows, "coors");
  GEOMOPS_DEF(module, Grouping, group_index, "index", "size");
  GEOMOPS_DEF(module, Grouping, group_csr, "indptr", "rows");
  GEOMOPS_DEF(module, Grouping, flatten_index, "index", "size");
  GEOMOPS_DEF(module, Sums, sum, "src", "index", "out", "size", "mean");
  GEOMOPS_DEF(module, Sums, gather, "values", "index", "rows", "mean");
  GEOMOPS_DEF(module, Extrema, extremum, "src", "index", "size", "largest", "nan_is_absent", "wide");
  GEOMOPS_DEF(module, Extrema, extremum_values, "src", "index", "size", "largest", "nan_is_absent");
  GEOMOPS_DEF(module, Extrema, route, "values", "index", "winners", "rows");
  GEOMOPS_DEF(module, Products, product, "src", "index", "size");
  GEOMOPS_DEF(module, Softmax, softmax, "src", "index", "size");
  GEOMOPS_DEF(module, Softmax, softmax_gradient, "grad", "result", "index", "size");
  GEOMOPS_DEF(module, Softmax, log_softmax, "src", "index", "size", "eps");
  GEOMOPS_DEF(module, Softmax, log_sum_exp, "src", "index", "size", "eps");
  GEOMOPS_DEF(module, Softmax, log_sum_exp_gradient, "grad", "src", "index", "base", "eps", "nan_is_absent");
  GEOMOPS_DEF(module, Deviations, squared_distances, "src", "index", "size");
  GEOMOPS_DEF(module, Deviations, centre, "src", "index", "scale");
  GEOMOPS_DEF(module, Voxels, find_cells, "points", "voxel_size", "coors_range");
  GEOMOPS_DEF(module, Voxels, fill_voxels, "points", "voxel_size", "coors_range", "max_points", "max_voxels");
}
