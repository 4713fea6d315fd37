// A thread walks a ray through the octree, depth first, counting its hits and staging them in chunks. Once the counts
// have become offsets, the chunks are copied into place. The staging space is a guess, and if the hits prove too many
// for it, the rays are walked a second time.
#include "rays.h"

#include "geomops/core/atomics.h"
#include "geomops/group/running_sum.h"
#include "ray.h"

namespace geomops::spc {
namespace {

// The order in which a node's children are taken: by their distance in bits from the nearest, then by number.
class ChildOrder {
 public:
  ChildOrder() {
    for (int nearest = 0; nearest < 8; ++nearest) {
      for (int j = 0; j < 8; ++j) by_distance_[nearest] |= 1u << (8 * count_bits(j ^ nearest) + j);
    }
  }

  // The first child in a mask that is not empty.
  GEOMOPS_HD int first(uint32_t mask, int nearest) const {
    const uint32_t ranked = mask * 0x01010101 & by_distance_[nearest];
    return count_bits(~ranked & (ranked - 1)) & 7;
  }

 private:
  uint32_t by_distance_[8] = {};  // a mask of children in each byte
};

// A node whose children are being taken.
struct alignas(8) Frame {
  int first_child;
  uint32_t state;  // from the lowest byte: the children still to take, all of them, the nearest, and the node's level

  GEOMOPS_HD uint32_t pending() const { return state & 0xff; }
  GEOMOPS_HD int nearest() const { return state >> 16 & 0xff; }
  GEOMOPS_HD int level() const { return state >> 24; }
  GEOMOPS_HD int take(int j) {
    state ^= 1 << j;
    return first_child + count_bits(state >> 8 & ((1 << j) - 1));
  }
};

template <typename Real>
struct Walk {
  Octree octree;
  Rays<Real> rays;
  int last_level;
  ChildOrder order;

  // Calls hit(how many came before, point index) for each hit of a ray, in order, and returns their number.
  template <typename Hit>
  GEOMOPS_HD int operator()(int number, Hit hit) const {
    const Ray<Real> ray(rays, number);
    if (!ray.is_proper()) return 0;
    Frame stack[kMaxLevel], frame{};  // the stack has only ancestors with children still to take
    Cell cell{};
    int height = 0, hits = 0;
    // Damaged sums could give nodes the same children, and a ray exponentially many paths.
    for (int node = 0, level = 0, visits = 0;; ++visits) {
      require_data(visits < octree.nodes, "a ray met more nodes than the pyramid has: octree or exsum is damaged");
      const Box box(cell, level);
      const Span<Real> span = ray.span(box);
      if (level == last_level) {
        if (ray.surely_enters(span) || enters(number, box)) hit(hits++, node);
      } else if (!ray.surely_misses(span)) {
        if (frame.pending()) stack[height++] = frame;
        const Children children = octree.children(node);
        const uint32_t pending = children.mask & ray.children_met(box, span);
        frame = {children.first, pending | children.mask << 8 | ray.nearest_child(box) << 16 | level << 24};
      }
      if (!frame.pending()) {
        if (height == 0) return hits;
        frame = stack[--height];
      }
      const int j = order.first(frame.pending(), frame.nearest()), above = level - frame.level();
      cell = Cell{cell.x >> above, cell.y >> above, cell.z >> above}.child(j);
      level = frame.level() + 1;
      node = frame.take(j);
    }
  }

  GEOMOPS_HD bool enters(int ray, const Box& box) const {
    const Span<double> span = rays.exact_span(ray, box);
    return span.entry > 0 && span.entry <= span.exit;
  }
};

// Chunk r takes the first hits of ray r. A ray that fills a chunk claims one of the spare ones after those.
struct Staging {
  static constexpr int kChunk = 16;
  struct alignas(8) Claim {
    int ray, first_hit;
  };

  int rays, spares;
  uint64_t* claimed;  // may come to more than `spares`
  Claim* claims;
  int *points, *counts;

  GEOMOPS_HD int* chunk(int64_t number) const { return points + number * kChunk; }

  // Null if none is left.
  GEOMOPS_HD int* claim(int ray, int first_hit) const {
    const uint64_t spare = atomic::increment(claimed);
    if (spare >= uint64_t(spares)) return nullptr;
    claims[spare] = {ray, first_hit};
    return chunk(rays + spare);
  }
};

struct Stage {
  const Staging& staging;
  int ray;
  int* chunk;

  GEOMOPS_HD void operator()(int hit, int point) {
    if (chunk && hit > 0 && hit % Staging::kChunk == 0) chunk = staging.claim(ray, hit);
    if (chunk) chunk[hit % Staging::kChunk] = point;
  }
};

template <typename Real>
struct StageHits {
  Walk<Real> walk;
  Staging staging;

  GEOMOPS_HD void operator()(int64_t ray) const {
    staging.counts[ray] = walk(ray, Stage{staging, int(ray), staging.chunk(ray)});
  }
};

// Walks every ray, and owns what was staged.
struct StagedHits {
  Scratch<uint8_t> memory;
  Staging staging;

  template <typename Backend, typename Real>
  StagedHits(const Backend& on, const Walk<Real>& walk, int rays, int spares) {
    const int64_t slots = (int64_t{rays} + spares) * Staging::kChunk;
    memory = Scratch<uint8_t>(
        on, slots * sizeof(int) + sizeof(uint64_t) + spares * sizeof(Staging::Claim) + rays * sizeof(int));
    const auto points = reinterpret_cast<int*>(memory.data());
    const auto claimed = reinterpret_cast<uint64_t*>(points + slots);
    const auto claims = reinterpret_cast<Staging::Claim*>(claimed + 1);
    staging = {rays, spares, claimed, claims, points, reinterpret_cast<int*>(claims + spares)};
    zero(on, claimed, 1);
    for_uneven(on, rays, StageHits<Real>{walk, staging});
  }
};

struct PlaceRays {
  const int* counts;
  int* offsets;

  GEOMOPS_HD uint64_t size(int ray) const { return counts[ray]; }
  GEOMOPS_HD void visit(int ray, uint64_t, uint64_t offset) const { offsets[ray] = int(offset); }
};

struct CopyChunk {
  Staging staging;
  const int* offsets;
  int *ray_index, *point_index;

  GEOMOPS_HD void operator()(int64_t chunk) const {
    const int64_t spare = chunk - staging.rays;
    if (spare >= int64_t(*staging.claimed)) return;
    const auto [ray, first_hit] = spare < 0 ? Staging::Claim{int(chunk), 0} : staging.claims[spare];
    const int count = staging.counts[ray] - first_hit, offset = offsets[ray] + first_hit;
    int points[Staging::kChunk];
    GEOMOPS_UNROLL
    for (int i = 0; i < Staging::kChunk; ++i) points[i] = i < count ? staging.chunk(chunk)[i] : 0;
    GEOMOPS_UNROLL
    for (int i = 0; i < Staging::kChunk; ++i) {
      if (i < count) ray_index[offset + i] = ray, point_index[offset + i] = points[i];
    }
  }
};

template <typename Real>
struct WriteDepths {
  Rays<Real> rays;
  Matrix<const int16_t> hierarchy;
  const int *ray_index, *point_index;
  int level, depths;
  Matrix<Real> out;

  GEOMOPS_HD void operator()(int64_t hit) const {
    const int point = point_index[hit];
    const Box box({hierarchy(point, 0), hierarchy(point, 1), hierarchy(point, 2)}, level);
    const Span<Real> span = rays.rounded_span(ray_index[hit], box);
    out(hit, 0) = span.entry;
    if (depths == 2) out(hit, 1) = span.exit;
  }
};

template <typename Real, typename Backend>
std::tuple<Tensor, Tensor, Tensor> trace(const Backend& on, const Octree& octree, const Tensor& hierarchy,
                                         const Tensor& origin, const Tensor& direction, int level, int depths) {
  const int count = checked_count(origin.rows(), "rays");
  const Walk<Real> walk{octree, {origin.matrix<const Real>(), direction.matrix<const Real>()}, level, {}};
  StagedHits staged(on, walk, count, count / 2 + 1024);
  const Scratch<int> offsets(on, count);
  uint64_t total;
  running_sum(on, count, PlaceRays{staged.staging.counts, offsets.data()}, &total);
  const int hits = checked_count(total, "hits");
  const int most_claims = hits / Staging::kChunk;
  if (most_claims > staged.staging.spares) {
    staged.memory = {};
    staged = StagedHits(on, walk, count, most_claims);
  }

  Tensor ray_index = empty(on, Dtype::int32, {hits}), point_index = empty(on, Dtype::int32, {hits});
  parallel_for(on, int64_t{count} + most_claims,
               CopyChunk{staged.staging, offsets.data(), ray_index.as<int>(), point_index.as<int>()});
  Tensor depth = empty(on, origin.dtype, {hits, depths});
  parallel_for(on, depths > 0 ? hits : 0,
               WriteDepths<Real>{walk.rays, hierarchy.matrix<const int16_t>(), ray_index.as<int>(),
                                 point_index.as<int>(), level, depths, depth.matrix<Real>()});
  return {std::move(ray_index), std::move(point_index), std::move(depth)};
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Tracing<Backend>::raytrace(const Backend& on, const Tensor& octree,
                                                              const Tensor& hierarchy, const Tensor& exsum,
                                                              const Tensor& origin, const Tensor& direction,
                                                              int64_t level, int depths) {
  require_like(hierarchy, "point_hierarchy", Dtype::int16, {hierarchy.rows(), 3});
  const bool single = origin.dtype == Dtype::float32;
  require_like(origin, "origin", single ? Dtype::float32 : Dtype::float64, {origin.rows(), 3});
  require_like(direction, "direction", origin.dtype, origin.shape);
  require(depths >= 0 && depths <= 2, "depths is ", depths, ", expected 0, 1 or 2");
  const auto of_precision = single ? trace<float, Backend> : trace<double, Backend>;
  return of_precision(on, view_octree(octree, exsum, hierarchy.rows()), hierarchy, origin, direction,
                      checked_level(level), depths);
}

template struct Tracing<Backend>;

}  // namespace geomops::spc
