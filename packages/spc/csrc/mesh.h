// The octree of the cells that triangles touch.
#pragma once

#include <tuple>

#include "geomops/core/tensor.h"

namespace geomops::spc {

template <typename Backend>
struct Meshing {
  // For triangles [F, 3, 3]: the octree; each leaf's lowest face; and the weights of that face's first two vertices
  // in its point nearest the leaf's centre. Waits for the device once a level.
  static std::tuple<Tensor, Tensor, Tensor> mesh_to_octree(const Backend& on, const Tensor& face_vertices,
                                                           int64_t level);
};

}  // namespace geomops::spc
