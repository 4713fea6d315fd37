// From an octree's bytes to its sums, its pyramid and its cells. The number of launches does not depend on the depth.
#include "batch.h"
#include "cells.h"
#include "tally.h"

namespace geomops::spc {
namespace {

struct CountChildren {
  const uint8_t* bytes;

  GEOMOPS_HD int operator()(int64_t at) const { return count_bits(bytes[at]); }
};

struct StoreSums {
  int64_t* sums;

  GEOMOPS_HD void operator()(int64_t at, int children, int64_t before) const { sums[at] = before + children; }
};

struct Span {
  int first, size;
};

// The levels that an item's bytes describe. They are sound if the last one starts where the bytes end.
struct Outline {
  Levels levels;
  int depth;
  int64_t nodes;
};

// Given sums that run through the whole batch, the first threads outline an item each, and the others restart a sum.
struct SplitSums {
  Uploaded<Span> items;
  const int64_t* sums;
  Outline* outlines;
  int* exsum;

  GEOMOPS_HD int64_t sum_within(Span item, int64_t at) const {
    return sums[at] - (item.first > 0 ? sums[item.first - 1] : 0);
  }

  GEOMOPS_HD void outline(Span item, Outline& out) const {
    int depth = 0;
    int64_t begin = 0, end = 1;
    for (; begin < end && end <= item.size && depth < kMaxLevel; ++depth) {
      out.levels.starts[depth + 1] = static_cast<int>(end);
      begin = end;
      end = 1 + sum_within(item, item.first + end - 1);
    }
    out.depth = depth;
    out.nodes = end;
  }

  GEOMOPS_HD void operator()(int64_t task) const {
    if (task < items.size) return outline(items[task], outlines[task]);
    const int at = static_cast<int>(task - items.size);
    exsum[at] = static_cast<int>(sum_within(items[items.last_up_to(at, [](Span item) { return item.first; })], at));
  }
};

Tensor make_pyramids(const std::vector<Span>& items, std::vector<Outline> outlines) {
  std::optional<int> shared_depth;
  for (size_t i = 0; i < items.size(); ++i) {
    Outline& outline = outlines[i];
    const int used = outline.levels.starts[outline.depth];
    require(used == items[i].size, "octree ", i, " has ", items[i].size, " bytes, which do not end with a level: its ",
            outline.depth, " whole levels (of at most ", kMaxLevel, ") take ", used);
    std::fill(outline.levels.starts + outline.depth + 1, std::end(outline.levels.starts),
              checked_count(outline.nodes, "nodes"));
    if (outline.depth == 1 && outline.nodes == 1) continue;  // the lone byte 0 suits any depth but 0
    require(shared_depth.value_or(outline.depth) == outline.depth, "octree ", i, " has depth ", outline.depth,
            ", expected the same as those before it, ", shared_depth.value_or(0));
    shared_depth = outline.depth;
  }
  const int depth = shared_depth.value_or(items.empty() ? 0 : 1);
  Tensor pyramids = empty(Cpu{}, Dtype::int32, {static_cast<int64_t>(items.size()), 2, depth + 2});
  for (size_t i = 0; i < items.size(); ++i) {
    require(outlines[i].depth <= depth, "octree ", i, " has a byte, but others have depth 0");
    write_pyramid(outlines[i].levels, depth, pyramids.as<int>() + i * 2 * (depth + 2));
  }
  return pyramids;
}

// A node's parent, and which child of it the node is.
struct alignas(8) Link {
  int parent, octant;
};

struct Forest {
  Uploaded<Item> items;
  Octree octrees;
  int depth;

  GEOMOPS_HD const Item& item_of(int byte) const {
    return items[items.last_up_to(byte, [](const Item& item) { return item.first_byte; })];
  }
  GEOMOPS_HD Octree octree(const Item& item) const {
    return part_of(octrees, item.first_byte, item.levels.starts[depth], item.levels.total());
  }
};

// Links the nodes that have a byte. It checks every sum and every level's end, so no link is left unwritten.
struct LinkNodes {
  Forest forest;
  Link* links;

  GEOMOPS_HD void operator()(int64_t byte) const {
    const Item& item = forest.item_of(byte);
    const Octree octree = forest.octree(item);
    const int node = static_cast<int>(byte) - item.first_byte, level = item.levels.level_of(node);
    const Children children = octree.children(node);
    require_data(
        node + 1 < item.levels.starts[level + 1] || children.first + children.count() == item.levels.starts[level + 2],
        "a pyramid's level sizes are not those of its octree");
    for (int j = 0, child = children.first; j < 8 && child < octree.size; ++j) {
      if (children.has(j)) links[item.first_byte + child++] = {node, j};
    }
  }
};

// The first threads write a root each. The others climb from a node that has a byte, to find its cell.
struct WriteParents {
  Forest forest;
  const Link* links;
  StoredCell* cells;

  GEOMOPS_HD void operator()(int64_t task) const {
    if (task < forest.items.size) return cells[forest.items[task].first_node] = Cell{0, 0, 0};
    const int byte = static_cast<int>(task - forest.items.size);
    const Item& item = forest.item_of(byte);
    uint64_t code = 0;
    for (int node = byte - item.first_byte, shift = 0; node > 0; shift += 3) {
      const Link link = links[item.first_byte + node];
      code |= uint64_t{static_cast<uint32_t>(link.octant)} << shift;
      node = link.parent;
    }
    if (byte > item.first_byte) cells[item.first_node + (byte - item.first_byte)] = from_morton(code);
  }
};

// On CUDA a byte is shared by eight threads, so that a warp's stores are adjacent.
struct WriteLeaves {
  static constexpr int kSharers = std::is_same_v<Backend, Cuda> ? 8 : 1;
  Forest forest;
  StoredCell* cells;

  GEOMOPS_HD void operator()(int64_t task) const {
    const int byte = static_cast<int>(task / kSharers);
    const Item& item = forest.item_of(byte);
    const int node = byte - item.first_byte;
    if (node < item.levels.starts[forest.depth - 1]) return;
    const StoredCell parent = cells[item.first_node + node];
    const Children children = forest.octree(item).children(node);
    for (int j = task % kSharers; j < 8; j += kSharers) {
      if (children.has(j)) cells[item.first_node + children[j]] = Cell{parent.x, parent.y, parent.z}.child(j);
    }
  }
};

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Decoding<Backend>::scan_octrees(const Backend& on, const Tensor& octrees,
                                                           const Integers& lengths) {
  std::vector<Span> items;
  int bytes = 0;
  for (const int64_t length : lengths) {
    items.push_back({bytes, checked_count(length, "bytes")});
    bytes = checked_count(bytes + length, "bytes");
  }
  require_like(octrees, "octrees", Dtype::uint8, {bytes});
  require_contiguous(octrees, "octrees");

  Readback<Backend, Outline> outlines(on, items.size());
  const Scratch<int64_t> sums(on, bytes);
  Tally(on, bytes, CountChildren{octrees.as<uint8_t>()}).visit(StoreSums{sums.data()});
  const Upload<Span> upload(on, items);
  Tensor exsum = empty(on, Dtype::int32, {bytes});
  parallel_for(on, items.size() + bytes, SplitSums{upload.view(), sums.data(), outlines.address(), exsum.as<int>()});
  return {make_pyramids(items, outlines.read()), std::move(exsum)};
}

template <typename Backend>
Tensor Decoding<Backend>::generate_points(const Backend& on, const Tensor& octrees, const Tensor& exsum,
                                          const Integers& starts, int depth) {
  const Batch batch(starts, depth);
  const Upload<Item> upload(on, batch.items);
  const Forest forest{upload.view(), view_octree(octrees, exsum), depth};
  batch.require_bytes(forest.octrees);
  const Scratch<Link> links(on, batch.bytes);
  parallel_for(on, batch.bytes, LinkNodes{forest, links.data()});
  Tensor cells = empty(on, Dtype::int16, {batch.nodes, 3});
  parallel_for(on, batch.items.size() + batch.bytes, WriteParents{forest, links.data(), cells.as<StoredCell>()});
  parallel_for(on, int64_t{batch.bytes} * WriteLeaves::kSharers, WriteLeaves{forest, cells.as<StoredCell>()});
  return cells;
}

template struct Decoding<Backend>;

}  // namespace geomops::spc
