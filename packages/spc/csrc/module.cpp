#include "geomops/bind/module.h"

#include "geomops/bind/table.h"
#include "mesh.h"
#include "packs.h"
#include "rays.h"
#include "structure.h"

PYBIND11_MODULE(_native, module) {
  using namespace geomops::spc;
  geomops::bind::initialise(module);
  GEOMOPS_DEF_CONVOLUTION(module);
  GEOMOPS_DEF(module, Meshing, mesh_to_octree, "face_vertices", "level");
  GEOMOPS_DEF(module, Tracing, raytrace, "octree", "point_hierarchy", "exsum", "origin", "direction", "level",
              "depths");
  GEOMOPS_DEF(module, PackOps, pack_diff, "feats", "boundaries", "transposed");
  GEOMOPS_DEF(module, PackOps, pack_reduce, "feats", "boundaries", "product");
  GEOMOPS_DEF(module, PackOps, pack_spread, "totals", "boundaries");
  GEOMOPS_DEF(module, PackOps, pack_scan, "feats", "boundaries", "product", "exclusive", "reverse");
  GEOMOPS_DEF(module, PackOps, pack_recur, "scale", "shift", "boundaries", "reverse");
  GEOMOPS_DEF(module, Integration, integrate, "feats", "tau", "boundaries", "exclusive");
  GEOMOPS_DEF(module, Integration, integrate_backward, "grad_totals", "grad_weights", "feats", "tau", "transmittance",
              "boundaries", "exclusive");
  GEOMOPS_DEF(module, Places, points_to_morton, "points");
  GEOMOPS_DEF(module, Places, morton_to_points, "morton");
  GEOMOPS_DEF(module, Places, grid_places, "point_hierarchies", "starts", "depth", "level");
  GEOMOPS_DEF(module, Building, points_to_octree, "points", "level", "sorted");
  GEOMOPS_DEF(module, Pooling, sum_rows, "values", "index", "groups");
  GEOMOPS_DEF(module, Decoding, scan_octrees, "octrees", "lengths");
  GEOMOPS_DEF(module, Decoding, generate_points, "octrees", "exsum", "starts", "depth");
  GEOMOPS_DEF(module, Queries, query, "octree", "exsum", "query_coords", "level", "with_parents");
  GEOMOPS_DEF(module, Corners, make_dual, "point_hierarchy", "starts");
  GEOMOPS_DEF(module, Corners, make_trinkets, "point_hierarchy", "point_hierarchy_dual", "starts", "dual_starts");
  GEOMOPS_DEF(module, Interpolation, blend, "coords", "pidx", "point_hierarchy", "trinkets", "feats", "level", "axes");
  GEOMOPS_DEF(module, Interpolation, spread, "coords", "pidx", "point_hierarchy", "trinkets", "grad", "corners",
              "level", "axes");
  GEOMOPS_DEF(module, Interpolation, slopes, "coords", "pidx", "point_hierarchy", "trinkets", "feats", "grad", "level",
              "axes");
  GEOMOPS_DEF(module, Neighbours, find_neighbours, "octrees", "exsum", "point_hierarchies", "kernel_vectors", "starts",
              "depth", "input_level", "output_level", "transposed", "mirrored");
}
