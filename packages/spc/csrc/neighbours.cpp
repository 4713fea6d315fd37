// The neighbour table of a convolution, from the octree.
//
// A walk from the root for every entry would take longer than a narrow convolution does. But the grandchildren of a
// node, a *brick* of 4x4x4 cells, have consecutive indices, so one word of bits and a first row say where they all
// are. A first pass describes every brick and finds the 27 around it. An entry then takes two loads, and only one
// beyond those bricks takes a walk.
#include "batch.h"
#include "cells.h"

namespace geomops::spc {
namespace {

constexpr int kBrickLevels = 2, kAround = 27, kCentre = 13;

struct alignas(16) Brick {
  uint64_t cells;
  int first_row;

  // The row of the cell with the same low bits as `cell`, or -1.
  GEOMOPS_HD int row_of(Cell cell) const {
    const uint64_t through = cells << (63 - (cell.octant(1) << 3 | cell.octant()));
    return through >> 63 ? first_row - 1 + count_bits(through >> 32) + count_bits(through) : -1;
  }
};

struct Part {
  int first_byte, bytes, first_node, nodes;
  LevelRows inputs, outputs, bricks;
};

struct alignas(16) Tap : Cell {};

GEOMOPS_HD void require_levels(bool condition) {
  require_data(condition, "a pyramid's level sizes are not those of its octree");
}

GEOMOPS_HD void require_own_cell(bool condition) {
  require_data(condition, "point_hierarchies does not hold the cells of the octrees");
}

struct Scene {
  Uploaded<Part> parts;
  Octree octrees;
  Cells hierarchies;
  int input_level, output_level, brick_level;
  int num_bricks, num_taps;  // there are no bricks where they would not pay
  Brick* bricks;
  int* around;  // [bricks, kAround]
  Tap* taps;    // what each adds to an output's cell

  GEOMOPS_HD Octree octree(const Part& part) const { return part_of(octrees, part.first_byte, part.bytes, part.nodes); }

  // The row of a cell of `level`, or -1.
  GEOMOPS_HD int find(const Part& part, const LevelRows& rows, Cell cell, int level) const {
    const int node = cell.is_in_grid(level) ? octree(part).find(cell, level) : -1;
    require_levels(node < 0 || rows.has(node));
    return node < 0 ? -1 : rows.row_of(node);
  }
};

// A thread reads a tap, or checks a level of an item, or finds one brick beside another. The one that finds the
// centre also describes it.
struct Prepare : Scene {
  Cells kernel_vectors;
  int sign;
  bool mirrored;

  GEOMOPS_HD void read_tap(int tap) const {
    const Cell vector = kernel_vectors[tap], opposite = kernel_vectors[num_taps - 1 - tap];
    const Cell negated{-vector.x, -vector.y, -vector.z};
    // Cells narrows what lies far outside, where neither vector finds anything.
    const bool is_near = Cell{vector.x + (1 << 16), vector.y + (1 << 16), vector.z + (1 << 16)}.is_in_grid(17);
    require_data(!mirrored || !is_near || opposite == negated,
                 "kernel_vectors was changed through .data, which its module cannot notice; assign a new tensor");
    taps[tap] = {sign < 0 ? negated : vector};
  }

  GEOMOPS_HD void check_level(const Part& part, bool of_inputs) const {
    const Range range = measure_level(octree(part), of_inputs ? input_level : output_level);
    const LevelRows rows = of_inputs ? part.inputs : part.outputs;
    require_levels(range.begin == rows.first_index && range.end - range.begin == rows.size);
  }

  GEOMOPS_HD Brick describe(const Part& part, int node) const {
    const Children children = octree(part).children(node);
    Brick brick{0, 0};
    int first = 0, count = 0;
    for (int j = 0; j < 8; ++j) {
      if (!children.has(j)) continue;
      const Children cells = octree(part).children(children[j]);
      brick.cells |= uint64_t{cells.mask} << 8 * j;
      first = cells.first - count;
      count += cells.count();
    }
    require_levels(count == 0 || (part.inputs.has(first) && part.inputs.has(first + count - 1)));
    brick.first_row = part.inputs.row_of(first);
    return brick;
  }

  int64_t tasks() const { return num_taps + 2 * int64_t{parts.size} + int64_t{num_bricks} * kAround; }

  GEOMOPS_HD void operator()(int64_t task) const {
    if (task < num_taps) return read_tap(task);
    task -= num_taps;
    if (task / 2 < parts.size) return check_level(parts[task / 2], task % 2);
    task -= 2 * int64_t{parts.size};
    const int brick = task / kAround, side = task % kAround;
    const Part part = parts[parts.last_up_to(brick, [](const Part& each) { return each.bricks.first_row; })];
    const int node = part.bricks.index_of(brick);
    const Cell cell = hierarchies[part.first_node + node];
    const Cell beside{cell.x + side / 9 - 1, cell.y + side / 3 % 3 - 1, cell.z + side % 3 - 1};
    const int found = around[task] = find(part, part.bricks, beside, brick_level);
    if (side != kCentre) return;
    require_own_cell(found == brick);
    bricks[brick] = describe(part, node);
  }
};

// A thread fills an output's column. Its cell is scaled up before a tap is added, or the sum is scaled down.
struct Fill : Scene {
  int up, down;
  Matrix<int> table;

  GEOMOPS_HD void operator()(int64_t row) const {
    const Part part = parts[parts.last_up_to(row, [](const Part& each) { return each.outputs.first_row; })];
    const Cell own = hierarchies[part.first_node + part.outputs.index_of(row)];
    // This also shows that outputs have distinct cells, so that no input row comes twice under a tap.
    require_own_cell(find(part, part.outputs, own, output_level) == row);
    const Cell origin{own.x << up, own.y << up, own.z << up}, centre = ancestor(origin, down + kBrickLevels);
    const int home = num_bricks > 0 ? find(part, part.bricks, centre, brick_level) : -1;

    for (int tap = 0; tap < num_taps; ++tap) {
      const Tap step = taps[tap];
      const Cell sum{origin.x + step.x, origin.y + step.y, origin.z + step.z};
      const Cell cell = ancestor(sum, down), brick = ancestor(cell, kBrickLevels);
      const uint32_t x = brick.x - centre.x + 1, y = brick.y - centre.y + 1, z = brick.z - centre.z + 1;
      int input = -1;
      if (((sum.x | sum.y | sum.z) & ((1 << down) - 1)) == 0) {
        if (home < 0 || x > 2 || y > 2 || z > 2) {
          input = find(part, part.inputs, cell, input_level);
        } else if (const int found = around[int64_t{home} * kAround + (x * 9 + y * 3 + z)]; found >= 0) {
          input = Brick(bricks[found]).row_of(cell);
        }
      }
      table(tap, row) = input;
    }
  }
};

}  // namespace

template <typename Backend>
Tensor Neighbours<Backend>::find_neighbours(const Backend& on, const Tensor& octrees, const Tensor& exsum,
                                            const Tensor& point_hierarchies, const Tensor& kernel_vectors,
                                            const Integers& starts, int depth, int input_level, int output_level,
                                            bool transposed, bool mirrored) {
  const Octree trees = view_octree(octrees, exsum);
  const Cells hierarchies(point_hierarchies, "point_hierarchies"), vectors(kernel_vectors, "kernel_vectors");
  const Batch batch(starts, depth);
  batch.require_level(input_level);
  batch.require_level(output_level);
  batch.require_bytes(trees);
  batch.require_nodes(hierarchies.size());

  const int brick_level = std::max(0, input_level - kBrickLevels);
  std::vector<Part> parts;
  Part part{};
  for (const Item& item : batch.items) {
    part = {item.first_byte,
            item.levels.starts[depth],
            item.first_node,
            item.levels.total(),
            part.inputs.next(item, input_level),
            part.outputs.next(item, output_level),
            part.bricks.next(item, brick_level)};
    parts.push_back(part);
  }
  const int outputs = part.outputs.end_row(), num_taps = vectors.size();
  const int up = std::max(0, input_level - output_level), down = std::max(0, output_level - input_level);
  const int64_t lookups = int64_t{outputs} * num_taps >> 3 * down;
  const bool bricks_pay = input_level >= kBrickLevels && lookups > int64_t{part.bricks.end_row()} * kAround + outputs;
  const int num_bricks = bricks_pay ? part.bricks.end_row() : 0;

  const Upload<Part> upload(on, parts);
  const Scratch<Brick> bricks(on, num_bricks);
  const Scratch<int> around(on, int64_t{num_bricks} * kAround);
  const Scratch<Tap> taps(on, num_taps);
  const Scene scene{upload.view(), trees,    hierarchies,   input_level,   output_level, brick_level,
                    num_bricks,    num_taps, bricks.data(), around.data(), taps.data()};
  const Prepare prepare{scene, vectors, transposed ? -1 : 1, mirrored};
  parallel_for(on, prepare.tasks(), prepare);
  Tensor table = empty(on, Dtype::int32, {num_taps, outputs});
  parallel_for(on, outputs, Fill{scene, up, down, table.matrix<int>()});
  return table;
}

template struct Neighbours<Backend>;

}  // namespace geomops::spc
