// The neighbour table of a convolution, from the octree.
//
// A walk from the root for every entry would take longer than a narrow convolution does. But the grandchildren of a
// node, a *brick* of 4x4x4 cells, have consecutive indices, so 64 bits and a first row say where they all
// are. A first pass describes every brick, finds the 27 around it, and works out where each tap leads from each cell
// of a brick. An entry then takes three loads and no branch. Only one beyond those bricks takes a walk.
#include "batch.h"
#include "cells.h"
#include "geomops/core/columns.h"

namespace geomops::spc {
namespace {

constexpr int kBrickLevels = 2, kBrickCells = 64, kTapsInFlight = 4;
// The bricks around one are numbered from 0 to 26. Two more numbers stand for no cell, and for one further away.
constexpr int kAround = 27, kNoSide = 27, kFarSide = 28, kSides = 32;

GEOMOPS_HD int place_in_brick(Cell cell) { return cell.octant(1) << 3 | cell.octant(); }

// Each half has a bit for each of its cells, and the row before its first.
struct alignas(16) Brick {
  uint32_t low_cells, high_cells;
  int before_low, before_high;

  GEOMOPS_HD int row_at(int place) const {
    const uint32_t through = (place < 32 ? low_cells : high_cells) << (~place & 31);
    const int row = (place < 32 ? before_low : before_high) + count_bits(through);
    return through >> 31 ? row : -1;
  }
};

// Where a tap leads: a brick around the one that it starts in, and a cell of that.
struct alignas(4) Route {
  static constexpr int kRemainderLevels = 5;
  uint8_t side, place;
  uint16_t remainder;  // see Split

  GEOMOPS_HD static uint16_t pack(Cell cell) {
    return (uint32_t(cell.x) << kRemainderLevels | cell.y) << kRemainderLevels | cell.z;
  }
};

// A cell of the output level splits into a cell of the input level and a remainder, which is 0 unless the output
// level is the finer. So does a kernel vector. A tap applies where the remainders agree, and adds the cells.
struct Split {
  Cell cell, remainder;
};

struct Part {
  int first_byte, bytes, first_node, nodes;
  LevelRows inputs, outputs, bricks;
};

GEOMOPS_HD void require_levels(bool condition) {
  require_data(condition, "a pyramid's level sizes are not those of its octree");
}

GEOMOPS_HD void require_own_cell(bool condition) {
  require_data(condition, "point_hierarchies does not hold the cells of the octrees");
}

// The point index of `cell`, whose ancestor `levels` up is `node`. Either may be -1.
GEOMOPS_HD int descend(const Octree& octree, int node, Cell cell, int levels) {
  for (int above = levels - 1; above >= 0 && node >= 0; --above) node = octree.children(node)[cell.octant(above)];
  return node;
}

GEOMOPS_HD int row_of(const LevelRows& rows, int node) {
  require_levels(node < 0 || rows.has(node));
  return node < 0 ? -1 : rows.row_of(node);
}

struct Scene {
  Uploaded<Part> parts;
  Octree octrees;
  Cells hierarchies, kernel_vectors;
  int input_level, output_level, brick_level;
  int up, down;  // the levels by which the input's lies below the output's, and above it
  bool transposed;
  int num_bricks;  // none where they would not pay
  Brick* bricks;   // with an empty one at -1
  int* around;     // [bricks, kSides]
  Route* routes;   // [padded_taps, kBrickCells]

  GEOMOPS_HD int num_taps() const { return kernel_vectors.size(); }
  GEOMOPS_HD int padded_taps() const { return round_up(num_taps(), +kTapsInFlight); }

  GEOMOPS_HD Octree octree(const Part& part) const { return part_of(octrees, part.first_byte, part.bytes, part.nodes); }

  GEOMOPS_HD Split split(Cell cell) const {
    const int low = (1 << down) - 1;
    return {ancestor(cell, down), {cell.x & low, cell.y & low, cell.z & low}};
  }

  GEOMOPS_HD Split step(int tap) const {
    const auto [cell, remainder] = split(kernel_vectors[tap]);
    return {transposed ? Cell{-cell.x, -cell.y, -cell.z} : cell, remainder};
  }

  // The row of a cell of `level`, or -1.
  GEOMOPS_HD int find(const Part& part, const LevelRows& rows, Cell cell, int level) const {
    return row_of(rows, descend(octree(part), cell.is_in_grid(level) ? 0 : -1, cell, level));
  }
};

// Several small jobs in one launch, the slowest first.
struct Prepare : Scene {
  bool mirrored;

  int64_t tasks() const {
    return 2 * int64_t{parts.size} + int64_t{num_bricks} * (1 + kSides) + int64_t{padded_taps()} * kBrickCells + 1;
  }

  GEOMOPS_HD void operator()(int64_t task) const {
    if (task < 2 * int64_t{parts.size}) return check_level(parts[task / 2], task % 2);
    task -= 2 * int64_t{parts.size};
    if (task < num_bricks) return describe_brick(task);
    task -= num_bricks;
    if (task < int64_t{num_bricks} * kSides) return find_beside(task / kSides, task % kSides);
    task -= int64_t{num_bricks} * kSides;
    if (task < int64_t{padded_taps()} * kBrickCells) {
      routes[task] = route(std::min<int>(task / kBrickCells, num_taps() - 1), task % kBrickCells);
    } else {
      bricks[-1] = {};
    }
  }

  GEOMOPS_HD void check_level(const Part& part, bool of_inputs) const {
    const Range range = measure_level(octree(part), of_inputs ? input_level : output_level);
    const LevelRows rows = of_inputs ? part.inputs : part.outputs;
    require_levels(range.begin == rows.first_index && range.end - range.begin == rows.size);
  }

  GEOMOPS_HD Part part_with(int brick) const {
    return parts[parts.last_up_to(brick, [](const Part& part) { return part.bricks.first_row; })];
  }

  GEOMOPS_HD void describe_brick(int brick) const {
    const Part part = part_with(brick);
    const Children children = octree(part).children(part.bricks.index_of(brick));
    uint64_t cells = 0;
    int first = 0, count = 0;
    for (int j = 0; j < 8; ++j) {
      if (!children.has(j)) continue;
      const Children grandchildren = octree(part).children(children[j]);
      cells |= uint64_t{grandchildren.mask} << 8 * j;
      first = grandchildren.first - count;
      count += grandchildren.count();
    }
    require_levels(count == 0 || (part.inputs.has(first) && part.inputs.has(first + count - 1)));
    const uint32_t low = cells, high = cells >> 32;
    const int before = part.inputs.row_of(first) - 1;
    bricks[brick] = {low, high, before, before + count_bits(low)};
  }

  GEOMOPS_HD void find_beside(int brick, int side) const {
    const Part part = part_with(brick);
    const Cell cell = hierarchies[part.first_node + part.bricks.index_of(brick)];
    const Cell beside = cell + Cell{side / 9 - 1, side / 3 % 3 - 1, side % 3 - 1};
    const int found = side < kAround ? find(part, part.bricks, beside, brick_level) : -1;
    require_own_cell(side != kAround / 2 || found == brick);
    around[int64_t{brick} * kSides + side] = found;
  }

  GEOMOPS_HD Route route(int tap, int place) const {
    // A vector too long to find anything may have been narrowed, and need not be compared.
    const Cell vector = kernel_vectors[tap], sum = vector + kernel_vectors[num_taps() - 1 - tap];
    require_data(!mirrored || sum == Cell{0, 0, 0} || !(vector + Cell{1 << 16, 1 << 16, 1 << 16}).is_in_grid(17),
                 "kernel_vectors was changed through .data, which its module cannot notice; assign a new tensor");
    const auto [offset, remainder] = step(tap);
    const Cell target = from_morton(place) + offset, side = ancestor(target, kBrickLevels) + Cell{1, 1, 1};
    const bool is_around = side.is_in_grid(2) && side.x < 3 && side.y < 3 && side.z < 3;
    return {static_cast<uint8_t>(is_around ? side.x * 9 + side.y * 3 + side.z : kFarSide),
            static_cast<uint8_t>(place_in_brick(target)), Route::pack(remainder)};
  }
};

// A thread fills an output's column.
struct Fill : Scene {
  Matrix<int> table;

  GEOMOPS_HD void operator()(int64_t row) const {
    const Part part = parts[parts.last_up_to(row, [](const Part& each) { return each.outputs.first_row; })];
    const Cell own = hierarchies[part.first_node + part.outputs.index_of(row)];
    require_own_cell(own.is_in_grid(output_level));
    const Split start = split({own.x << up, own.y << up, own.z << up});

    // Finding the output at its own cell shows that cells are distinct, so no input row comes twice under a tap. That
    // walk and the one to its brick begin together.
    const int fork_level = std::min(output_level, brick_level), below_fork = output_level - fork_level;
    const int fork = descend(octree(part), 0, ancestor(own, below_fork), fork_level);
    require_own_cell(row_of(part.outputs, descend(octree(part), fork, own, below_fork)) == row);
    const Cell brick = ancestor(start.cell, kBrickLevels);
    const int home =
        num_bricks ? row_of(part.bricks, descend(octree(part), fork, brick, brick_level - fork_level)) : -1;

    const Route* const my_routes = routes + place_in_brick(start.cell);
    if (home >= 0 && fill_from_bricks(row, Route::pack(start.remainder), my_routes, around + int64_t{home} * kSides))
      return;
    for (int tap = 0; tap < num_taps(); ++tap) {
      if (home >= 0 && my_routes[int64_t{tap} * kBrickCells].side != kFarSide) continue;
      const auto [offset, remainder] = step(tap);
      table(tap, row) = remainder == start.remainder ? find(part, part.inputs, start.cell + offset, input_level) : -1;
    }
  }

  // Returns whether every tap stayed among the bricks `sides`.
  GEOMOPS_HD bool fill_from_bricks(int64_t row, int remainder, const Route* next, const int* sides) const {
    int* entry = &table(0, row);
    int furthest = 0;
    for (int left = num_taps(); left > 0; left -= kTapsInFlight, next += kTapsInFlight * kBrickCells) {
      const auto taken = make_pack<kTapsInFlight>([&](int i) { return next[i * kBrickCells]; });
      const auto found = make_pack<kTapsInFlight>([&](int i) {
        const int side = taken[i].remainder == remainder ? taken[i].side : kNoSide;
        furthest = std::max(furthest, side);
        return bricks[sides[side]];
      });
      GEOMOPS_UNROLL
      for (int i = 0; i < kTapsInFlight; ++i, entry += table.row_stride) {
        if (i < left) *entry = found[i].row_at(taken[i].place);
      }
    }
    return furthest < kFarSide;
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
  require(transposed ? input_level <= output_level : input_level >= output_level, "jump is negative");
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
  const bool bricks_pay = input_level >= kBrickLevels && down <= Route::kRemainderLevels &&
                          lookups > int64_t{part.bricks.end_row()} * kAround + outputs;
  const int num_bricks = bricks_pay ? part.bricks.end_row() : 0;

  const Upload<Part> upload(on, parts);
  const Scratch<Brick> bricks(on, num_bricks + 1);
  const Scratch<int> around(on, int64_t{num_bricks} * kSides);
  const Scratch<Route> routes(on, round_up(int64_t{num_taps}, kTapsInFlight) * kBrickCells);
  const Scene scene{upload.view(), trees,        hierarchies, vectors,    input_level, output_level,
                    brick_level,   up,           down,        transposed, num_bricks,  bricks.data() + 1,
                    around.data(), routes.data()};
  const Prepare prepare{scene, mirrored};
  parallel_for(on, prepare.tasks(), prepare);
  Tensor table = empty(on, Dtype::int32, {num_taps, outputs});
  parallel_for(on, outputs, Fill{scene, table.matrix<int>()});
  return table;
}

template struct Neighbours<Backend>;

}  // namespace geomops::spc
