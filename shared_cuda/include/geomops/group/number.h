// number_marked(on, count, body, total) numbers the items for which body.marked(item) holds. For every item it calls
// body.visit(item, is it marked, how many marked items precede it); visit() must not change what marked() reads.
// Unless `total` is null it stores there how many are marked, and on CUDA waits for the device to do so.
#pragma once

#include "geomops/group/running_sum.h"

namespace geomops {
namespace detail {

template <typename Body>
struct MarksAsSizes : Body {
  GEOMOPS_HD bool size(int item) const { return this->marked(item); }
};

}  // namespace detail

template <typename Backend, typename Body>
void number_marked(const Backend& on, int count, const Body& body, int* total) {
  running_sum(on, count, detail::MarksAsSizes<Body>{body}, total);
}

}  // namespace geomops
