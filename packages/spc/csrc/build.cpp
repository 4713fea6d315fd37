// From cells to an octree's bytes, all levels at once.
//
// Among cells in Morton order, each *opens* a node on every level where it parts from the cell before. Those marks
// are kept as a bit for each level and cell, level after level. That is also the order of the nodes, so the number of
// marks before a mark is its node's point index.
#include "cells.h"
#include "codes.h"
#include "structure.h"
#include "tally.h"
#include "transfer.h"

namespace geomops::spc {
namespace {

constexpr int kRun = 32;

struct Report {
  int64_t bytes, nodes;
  bool outside, disordered;
};

struct CodeOfCell {
  Cells cells;
  int level;
  Report* report;

  GEOMOPS_HD TaggedCode operator()(int64_t i) const {
    const Cell cell = cells[i];
    if (!cell.is_in_grid(level)) report->outside = true;
    return {wrapped_morton(cell, level), 0};
  }
};

// The marks of kRun cells on one level, and the number of all marks before them.
struct alignas(8) Run {
  uint32_t marks;
  int before;

  GEOMOPS_HD bool opens(int i) const { return marks >> i & 1; }
  GEOMOPS_HD int node(int i) const { return before + count_bits(marks & ((1u << i) - 1)); }
};

struct MarkRuns {
  Codes codes;
  int depth;
  Matrix<Run> runs;
  Report* report;

  GEOMOPS_HD void operator()(int64_t run) const {
    const int first = run * kRun, count = std::min(+kRun, codes.size - first);
    uint32_t marks[kMaxLevel + 1] = {};  // from the last level up
    uint64_t previous = codes[std::max(first - 1, 0)].code;
    bool ordered = true;
    for (int i = 0; i < count; ++i) {
      const uint64_t code = codes[first + i].code;
      const int opened = first + i == 0 ? depth + 1 : count_digits(code ^ previous);
      GEOMOPS_UNROLL
      for (int above = 0; above <= kMaxLevel; ++above) marks[above] |= uint32_t{above < opened} << i;
      ordered &= previous <= code;
      previous = code;
    }
    if (!ordered) report->disordered = true;
    GEOMOPS_UNROLL
    for (int above = 0; above <= kMaxLevel; ++above) {
      if (above <= depth) runs(depth - above, run).marks = marks[above];
    }
  }
};

struct CountMarks {
  const Run* runs;

  GEOMOPS_HD int operator()(int64_t run) const { return count_bits(runs[run].marks); }
};

struct NumberRuns {
  Run* runs;
  int64_t first_of_leaves, last;
  Report* report;

  GEOMOPS_HD void operator()(int64_t run, int marks, int64_t before) const {
    runs[run].before = static_cast<int>(before);
    if (run == first_of_leaves) report->bytes = before;
    if (run == last) report->nodes = before + marks;
  }
};

// A cell that opens a node also opens its first child.
struct DescribeNodes {
  Codes codes;
  int depth;
  Matrix<const Run> runs;
  uint8_t* octants;
  int* first_children;

  GEOMOPS_HD void operator()(int64_t cell) const {
    uint64_t code = codes[cell].code;
    for (int level = depth, child = 0; level >= 0; --level, code >>= 3) {
      const Run run = runs(level, cell / kRun);
      if (!run.opens(cell % kRun)) return;
      const int node = run.node(cell % kRun);
      octants[node] = code & 7;
      if (level < depth) first_children[node] = child;
      child = node;
    }
  }
};

struct WriteBytes {
  const uint8_t* octants;
  const int* first_children;
  int size, nodes;
  uint8_t* bytes;

  GEOMOPS_HD void operator()(int64_t node) const {
    const int end = node + 1 < size ? first_children[node + 1] : nodes;
    uint32_t byte = 0;
    for (int child = first_children[node]; child < end; ++child) byte |= 1u << octants[child];
    bytes[node] = byte;
  }
};

}  // namespace

template <typename Backend>
Tensor Building<Backend>::points_to_octree(const Backend& on, const Tensor& points, int level, bool sorted) {
  const Cells cells(points, "points");
  const int depth = checked_level(level), count = cells.size();
  if (count == 0) {
    Tensor childless = empty(on, Dtype::uint8, {1});
    zero(on, childless.as<uint8_t>(), 1);
    return childless;
  }

  Readback<Backend, Report> readback(on, 1);
  const Scratch<Slot> slots(on, count);
  const Codes codes{slots.data(), count, 3 * depth};
  const CodeOfCell code_of_cell{cells, depth, readback.address()};
  sorted ? fill_codes(on, codes, code_of_cell) : sort_codes(on, codes, code_of_cell);

  const int64_t per_level = ceil_div(count, kRun), all = per_level * (depth + 1);
  const Scratch<Run> run_memory(on, all);
  const Matrix<Run> runs{run_memory.data(), per_level};
  parallel_for(on, per_level, MarkRuns{codes, depth, runs, readback.address()});
  Tally(on, all, CountMarks{runs.data}).visit(NumberRuns{runs.data, all - per_level, all - 1, readback.address()});

  const Report report = readback.read()[0];
  require(sorted || !report.outside, "points has a cell outside the grid, expected 0 to ", (1 << depth) - 1,
          " at level ", depth);
  require(report.outside || !report.disordered, "points is not in Morton order, but sorted is True");
  const int nodes = checked_count(report.nodes, "nodes"), size = static_cast<int>(report.bytes);
  const Scratch<uint8_t> octants(on, nodes);
  const Scratch<int> first_children(on, size);
  parallel_for(on, count, DescribeNodes{codes, depth, runs, octants.data(), first_children.data()});
  Tensor octree = empty(on, Dtype::uint8, {size});
  parallel_for(on, size, WriteBytes{octants.data(), first_children.data(), size, nodes, octree.as<uint8_t>()});
  return octree;
}

template struct Building<Backend>;

}  // namespace geomops::spc
