#include "geomops/group/voxels.h"

#include "grids.h"

namespace geomops::sparsetensor {
namespace {

// An item is one feature of one voxel.
struct PadWithMean {
  Matrix<float> places;
  const int* counts;
  int64_t max_points, features;

  GEOMOPS_HD void operator()(int64_t item) const {
    const int64_t voxel = item / features, feature = item % features, first = voxel * max_points;
    const int count = counts[voxel];
    float sum = 0;
    for (int place = 0; place < count; ++place) sum += places(first + place, feature);
    for (int place = count; place < max_points; ++place) places(first + place, feature) = sum / count;
  }
};

struct NameGroups {
  const int* group_of_voxel;
  int64_t kept;
  int* voxel_of_group;

  GEOMOPS_HD void operator()(int64_t voxel) const {
    voxel_of_group[group_of_voxel[voxel]] = voxel < kept ? static_cast<int>(voxel) : -1;
  }
};

struct NamePoints {
  Segments segments;
  const int* voxel_of_group;
  int64_t* ids;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Slot slot = segments.slots[item];
    ids[slot.row] = segments.has(slot.group) ? voxel_of_group[slot.group] : -1;
  }
};

Tensor voxel_of_points(const Backend& on, const FilledVoxels& filled) {
  const Segments& segments = filled.segments;
  const Scratch<int> voxel_of_group(on, segments.groups);
  Tensor ids = empty(on, Dtype::int64, {segments.slot_count});
  parallel_for(on, segments.groups,
               NameGroups{filled.group_of_voxel.data(), filled.voxels.rows(), voxel_of_group.data()});
  parallel_for(on, segments.slot_count, NamePoints{segments, voxel_of_group.data(), ids.as<int64_t>()});
  return ids;
}

}  // namespace

template <typename Backend>
auto Voxels<Backend>::fill_voxels(const Backend& given, const Tensor& points, const std::vector<double>& voxel_size,
                                  const std::vector<double>& coors_range, int64_t max_points, int64_t max_voxels,
                                  bool with_means, bool with_ids, [[maybe_unused]] bool serial) -> Filled {
  require(points.dtype == Dtype::float32, "points is ", points.dtype, ", expected float32");
  Backend on = given;
#ifndef __CUDACC__
  if (serial) on.threads = 1;
#endif
  FilledVoxels filled = geomops::fill_voxels<float>(on, points, {voxel_size, coors_range}, max_points, max_voxels,
                                                    Grids<Backend>::sort_rows);
  if (with_means) {
    const int64_t features = points.columns();
    parallel_for(on, filled.voxels.rows() * features,
                 PadWithMean{{filled.voxels.as<float>(), features}, filled.counts.as<int>(), max_points, features});
  }
  OptionalTensor ids;
  if (with_ids) ids = voxel_of_points(on, filled);
  return {std::move(filled.voxels), std::move(filled.cells), std::move(filled.counts), std::move(ids)};
}

template struct Voxels<Backend>;

}  // namespace geomops::sparsetensor
