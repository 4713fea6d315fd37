// The octree grows from the root, a level at a time. A *contact* is a face and a node that it touches. Each finds
// which of the node's children its face touches, adds them to the node's byte, and splits into one contact for each.
// Counting the bytes' bits numbers the next level in Morton order, so nothing is sorted, and a face that covers a
// million cells is a million items of work.
#include "mesh.h"

#include <vector>

#include "geomops/core/atomics.h"
#include "geomops/group/running_sum.h"
#include "triangle.h"

namespace geomops::spc {
namespace {

// A level's contacts and nodes are counted in the two halves of one sum, and each may have 8 children.
constexpr int64_t kMaxContacts = (1 << 29) - 1;

template <typename Real>
struct Faces {
  const Real* data;
  int64_t strides[3];

  explicit Faces(const Tensor& tensor)
      : data(tensor.as<const Real>()), strides{tensor.strides[0], tensor.strides[1], tensor.strides[2]} {}

  GEOMOPS_HD uint32_t children_met(int face, Cell cell, int level) const {
    const Box box(cell, level);
    const Verdict verdict = load<Real>(face).children_met(box, level);
    return (kIsWide || verdict.is_certain() ? verdict : load<double>(face).children_met(box, level)).possible;
  }

  GEOMOPS_HD Barycentric<Real> nearest(int face, const Box& box) const {
    Barycentric<Real> found;
    if (load<Real>(face).find_nearest(box, found) || kIsWide) return found;
    Barycentric<double> wide;
    load<double>(face).find_nearest(box, wide);
    return {Real(wide.first), Real(wide.second)};
  }

 private:
  static constexpr bool kIsWide = std::is_same_v<Real, double>;

  template <typename As>
  GEOMOPS_HD Triangle<As> load(int face) const {
    const Matrix<const Real> rows{data + face * strides[0], strides[1], strides[2]};
    Triangle<As> triangle;
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) triangle.vertex[i] = {rows(i, 0), rows(i, 1), rows(i, 2)};
    return triangle;
  }
};

struct alignas(16) Contact {
  int face, node;  // the node's place within its level
  uint16_t x, y, z, children;

  GEOMOPS_HD Cell cell() const { return {x, y, z}; }
};

// One level while it is worked on. There are never more nodes than contacts.
struct Level {
  int depth, count, nodes;
  Contact* contacts;
  uint32_t* masks;    // of the nodes' children
  uint64_t* offsets;  // in the next level: of a contact's first part, and in the high half of a node's first child

  GEOMOPS_HD uint32_t first_part(int contact) const { return uint32_t(offsets[contact]); }

  // Calls visit(the child's place in the next level, its cell) for each child that a contact's face touches.
  template <typename Visit>
  GEOMOPS_HD void for_children(const Contact& contact, const Visit& visit) const {
    const uint32_t mask = masks[contact.node], first = offsets[contact.node] >> 32;
    for (uint32_t left = contact.children; left != 0; left &= left - 1) {
      const uint32_t lower = ~left & (left - 1);
      visit(first + count_bits(mask & lower), contact.cell().child(count_bits(lower)));
    }
  }
};

// A level with its memory.
struct OwnedLevel {
  Scratch<uint8_t> memory;
  Level level;

  template <typename Backend>
  OwnedLevel(const Backend& on, int depth, int64_t count, int64_t nodes) {
    require(count <= kMaxContacts, "the faces touch ", count, " cells of level ", std::max(depth, 0),
            ", counting a cell once for each face; expected at most ", kMaxContacts, " above the last level");
    memory = Scratch<uint8_t>(on, count * (sizeof(Contact) + sizeof(uint64_t)) + nodes * sizeof(uint32_t));
    const auto contacts = reinterpret_cast<Contact*>(memory.data());
    const auto offsets = reinterpret_cast<uint64_t*>(contacts + count);
    level = {depth, int(count), int(nodes), contacts, reinterpret_cast<uint32_t*>(offsets + count), offsets};
  }
};

struct Seed {
  Level root;

  GEOMOPS_HD void operator()(int64_t face) const {
    root.contacts[face] = {int(face), 0, 0, 0, 0, 0};
    if (face == 0) root.masks[0] = 0;
  }
};

template <typename Real>
struct FindChildren {
  Level level;
  Faces<Real> faces;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Contact contact = level.contacts[item];
    const uint32_t met = faces.children_met(contact.face, contact.cell(), level.depth) & (level.depth < 0 ? 1 : 0xff);
    level.contacts[item].children = met;
    atomic::set_missing_bits(level.masks + contact.node, met);
  }
};

// Item i is contact i and, if there is one, node i.
struct NumberChildren {
  Level level;
  uint8_t* bytes;

  GEOMOPS_HD uint64_t size(int item) const {
    const uint64_t children = item < level.nodes ? count_bits(level.masks[item]) : 0;
    return children << 32 | count_bits(level.contacts[item].children);
  }
  GEOMOPS_HD void visit(int item, uint64_t, uint64_t offset) const {
    level.offsets[item] = offset;
    if (item < level.nodes) bytes[item] = level.masks[item];
  }
};

struct Split {
  Level level, next;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Contact contact = level.contacts[item];
    Contact* part = next.contacts + level.first_part(item);
    level.for_children(contact, [&](uint32_t node, Cell cell) {
      *part++ = {contact.face, int(node), uint16_t(cell.x), uint16_t(cell.y), uint16_t(cell.z), 0};
      next.masks[node] = 0;
    });
  }
};

struct ClearFaces {
  int64_t* face_of;

  GEOMOPS_HD void operator()(int64_t leaf) const { face_of[leaf] = INT64_MAX; }
};

struct ClaimLeaves {
  Level level;
  int64_t* face_of;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Contact contact = level.contacts[item];
    level.for_children(contact, [&](uint32_t leaf, Cell) { atomic::lower_to(face_of + leaf, contact.face); });
  }
};

template <typename Real>
struct WriteWeights {
  Level level;
  Faces<Real> faces;
  const int64_t* face_of;
  Matrix<Real> weights;

  GEOMOPS_HD void operator()(int64_t item) const {
    const Contact contact = level.contacts[item];
    level.for_children(contact, [&](uint32_t leaf, Cell cell) {
      if (face_of[leaf] != contact.face) return;
      const Barycentric<Real> nearest = faces.nearest(contact.face, Box(cell, level.depth + 1));
      weights(leaf, 0) = nearest.first, weights(leaf, 1) = nearest.second;
    });
  }
};

// Joins the levels' bytes.
struct Concatenate {
  const uint8_t* bytes[kMaxLevel];
  int64_t starts[kMaxLevel + 1];
  uint8_t* octree;

  GEOMOPS_HD void operator()(int64_t node) const {
    int level = 0;
    while (node >= starts[level + 1]) ++level;
    octree[node] = bytes[level][node - starts[level]];
  }
};

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Meshing<Backend>::mesh_to_octree(const Backend& on, const Tensor& face_vertices,
                                                                    int64_t level) {
  const int depth = checked_level(level);
  const bool wide = face_vertices.dtype == Dtype::float64;
  const Dtype dtype = wide ? Dtype::float64 : Dtype::float32;
  require_like(face_vertices, "face_vertices", dtype, {face_vertices.rows(), 3, 3});
  const auto with_precision = [&](const auto& body) { wide ? body(double{}) : body(float{}); };

  // A root that is the leaf is found as the first child of a cell twice its size.
  OwnedLevel owned(on, depth == 0 ? -1 : 0, face_vertices.rows(), 1);
  const Level& current = owned.level;
  parallel_for(on, current.count, Seed{current});
  std::vector<Scratch<uint8_t>> bytes;
  Concatenate join{};
  int64_t children;
  while (true) {
    with_precision([&](auto real) {
      for_uneven(on, current.count, FindChildren<decltype(real)>{current, Faces<decltype(real)>(face_vertices)});
    });
    uint8_t* const own_bytes = bytes.emplace_back(on, current.nodes).data();
    uint64_t totals;
    running_sum(on, current.count, NumberChildren{current, own_bytes}, &totals);
    children = totals >> 32;
    if (current.depth >= 0) {
      join.bytes[current.depth] = own_bytes;
      join.starts[current.depth + 1] = join.starts[current.depth] + current.nodes;
    }
    if (children == 0 || current.depth + 1 == depth) break;
    OwnedLevel next(on, current.depth + 1, uint32_t(totals), children);
    parallel_for(on, current.count, Split{current, next.level});
    owned = std::move(next);
  }

  Tensor face_idx = empty(on, Dtype::int64, {children});
  const auto face_of = face_idx.as<int64_t>();
  parallel_for(on, children, ClearFaces{face_of});
  parallel_for(on, current.count, ClaimLeaves{current, face_of});
  Tensor weights = empty(on, dtype, {children, 2});
  with_precision([&](auto real) {
    using Real = decltype(real);
    const WriteWeights<Real> write{current, Faces<Real>(face_vertices), face_of, weights.matrix<Real>()};
    for_uneven(on, current.count, write);
  });
  Tensor octree = empty(on, Dtype::uint8, {children > 0 ? join.starts[depth] : 0});
  join.octree = octree.as<uint8_t>();
  parallel_for(on, octree.rows(), join);
  return {std::move(octree), std::move(face_idx), std::move(weights)};
}

template struct Meshing<Backend>;

}  // namespace geomops::spc
