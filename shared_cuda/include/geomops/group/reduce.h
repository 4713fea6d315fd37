// reduce_segments(on, segments, width, reducer) reduces the rows of every group, channel by channel, in an order
// that depends on the sizes alone, so results repeat bit for bit.
//
// The slots are cut into equal tiles with no regard for groups, so a hub costs no more than its rows. A first
// step finishes the groups that lie inside a tile and leaves the pieces of those that a tile's edge cuts; a second
// joins the pieces, and writes the empty groups.
//
// A reducer (such as Sum, in sum.h) has:
//   State, clear(state), merge(state, later)   one channel's running result;
//   fetch(row, columns)                        only loads, so that several rows can be in flight;
//   lift(fetched, i, row)                      the State of the i-th of those columns;
//   finish(group, size, columns, states)       writes a group's result.
#pragma once

#ifdef __CUDACC__
#include "geomops/group/reduce_cuda.cuh"
#include "geomops/group/reduce_short_cuda.cuh"
#else
#include "geomops/group/reduce_cpu.h"
#endif
