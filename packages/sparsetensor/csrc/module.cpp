#include "geomops/bind/module.h"

#include "batch_norm.h"
#include "geomops/bind/table.h"
#include "grids.h"
#include "groups.h"
#include "maps.h"
#include "products.h"
#include "windows.h"

PYBIND11_MODULE(_native, module) {
  using namespace geomops::sparsetensor;
  geomops::bind::initialise(module);
  GEOMOPS_DEF_CONVOLUTION(module);
  GEOMOPS_DEF(module, Indexing, insert_coordinates, "coordinates", "stride", "any_batch");
  GEOMOPS_DEF(module, Indexing, distinct_rows, "rows");
  GEOMOPS_DEF(module, Indexing, stride_coordinates, "coordinates", "stride");
  GEOMOPS_DEF(module, Indexing, expand_coordinates, "coordinates", "stride", "offsets", "on_grid");
  GEOMOPS_DEF(module, Halving, count_halvings, "bricks", "stride");
  GEOMOPS_DEF(module, Halving, halve_coordinates, "bricks", "stride", "rows", "families");
  GEOMOPS_DEF(module, Lookup, find_rows, "the coordinate map", "bricks", "order", "stride", "the query", "to_cells");
  GEOMOPS_DEF(module, Lookup, find_neighbours, "the coordinate map", "bricks", "order", "stride", "the other map",
              "centre_order", "offsets");
  GEOMOPS_DEF(module, Grids, slide_window, "indices", "shape", "size", "stride", "padding", "dilation", "transposed");
  GEOMOPS_DEF(module, Grids, search_neighbours, "indices", "size", "dilation");
  GEOMOPS_DEF(module, Dense, place_rows, "indices", "shape");
  GEOMOPS_DEF(module, Dense, to_planes, "features", "indices");
  GEOMOPS_DEF(module, Dense, from_planes, "the gradient", "row_of_cell", "cell_of_row");
  GEOMOPS_DEF(module, Voxels, fill_voxels, "points", "voxel_size", "coors_range", "max_points", "max_voxels",
              "with_means", "with_ids", "serial");
  GEOMOPS_DEF(module, Windows, window_sum, "features", "its coordinate map", "order", "kernel", "bias", "input_counts",
              "output_counts");
  GEOMOPS_DEF(module, Windows, window_products, "features", "the gradient", "neighbours", "order");
  GEOMOPS_DEF(module, Windows, window_max, "features", "its coordinate map", "order", "with_winners");
  GEOMOPS_DEF(module, Windows, window_select, "the gradient", "winners", "neighbours", "order", "reversed");
  GEOMOPS_DEF(module, Windows, window_ties, "the gradient", "keys", "output_keys", "neighbours", "order");
  GEOMOPS_DEF(module, BatchNorm, normalize, "input", "residual", "running_mean", "running_var", "weight", "bias", "eps",
              "relu");
  GEOMOPS_DEF(module, BatchNorm, batch_norm, "input", "residual", "weight", "bias", "running_mean", "running_var",
              "num_batches_tracked", "momentum", "eps", "relu");
  GEOMOPS_DEF(module, BatchNorm, batch_norm_gradients, "grad", "input", "statistics", "weight", "bias", "out", "eps",
              "frozen");
  GEOMOPS_DEF(module, Groups, sort_groups, "index", "size");
  GEOMOPS_DEF(module, Groups, group_sum, "features", "index", "layout", "mean");
  GEOMOPS_DEF(module, Groups, group_gather, "features", "index", "layout", "mean");
  GEOMOPS_DEF(module, Groups, group_max, "features", "index", "layout");
  GEOMOPS_DEF(module, Groups, route_to_winners, "features", "index", "winners");
  GEOMOPS_DEF(module, Products, sparse_product, "features", "rows", "cols", "weights", "size");
  GEOMOPS_DEF(module, Products, term_dots, "left", "right", "rows", "cols");
  GEOMOPS_DEF(module, Corners, cell_corners, "query", "stride", "wide");
}
