// What scans and reductions over packs fold. A *state* has identity(), an associative then(next), and of(), which makes
// one from an element of each input.
#pragma once

#include "geomops/core/backend.h"
#include "geomops/core/half.h"
#include "geomops/core/view.h"

namespace geomops::spc {

template <typename Value>
struct Sum {
  Value value;

  GEOMOPS_HD static Sum identity() { return {0}; }
  GEOMOPS_HD static Sum of(Value value) { return {value}; }
  GEOMOPS_HD static Sum of(Value weight, Value value) { return {weight * value}; }
  GEOMOPS_HD Sum then(Sum next) const { return {value + next.value}; }
};

// A state for each element of one or two matrices. T may be the state itself.
template <typename T, typename State, int kInputs = 1>
struct Terms {
  Matrix<const T> inputs[kInputs];

  GEOMOPS_HD State operator()(int row, int channel) const {
    return term(&inputs[0](row, channel), &inputs[kInputs - 1](row, channel));
  }

  // Folds `count` rows from `row` into `state`. Pointers step from row to row, since 64-bit index products would cost
  // more than all the rest. CUDA loads a batch before it uses any, so as to wait once.
  GEOMOPS_HD State fold(State state, int row, bool backwards, int count, int channel) const {
    constexpr int kBatch = std::is_same_v<Backend, Cuda> ? 8 : 1;
    const Matrix<const T>&first = inputs[0], &last = inputs[kInputs - 1];
    const int64_t first_step = backwards ? -first.row_stride : first.row_stride;
    const int64_t last_step = backwards ? -last.row_stride : last.row_stride;
    const T *a = &first(row, channel), *b = &last(row, channel);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; count > 0; count -= kBatch) {
      State batch[kBatch];
      GEOMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i, a += first_step, b += last_step) {
        batch[i] = i < count ? term(a, b) : State::identity();
      }
      GEOMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) state = state.then(batch[i]);
    }
    return state;
  }

  GEOMOPS_HD static State term(const T* a, [[maybe_unused]] const T* b) {
    if constexpr (std::is_same_v<T, State>) {
      return *a;
    } else if constexpr (kInputs == 1) {
      return State::of(widen(*a));
    } else {
      return State::of(widen(*a), widen(*b));
    }
  }
};

}  // namespace geomops::spc
