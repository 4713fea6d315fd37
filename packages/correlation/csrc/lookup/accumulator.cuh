// Sums that many blocks add to.
#pragma once

#include "problem.h"

namespace geomops::correlation::lookup {

template <typename W>
__device__ __forceinline__ void add_atomically(W* sums, const Vector<W, 4>& terms) {
#pragma unroll
  for (int k = 0; k < 4; ++k) atomicAdd(sums + k, terms[k]);
}

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
__device__ __forceinline__ void add_atomically(float* sums, const Vector<float, 4>& terms) {
  atomicAdd(reinterpret_cast<float4*>(sums), bit_cast<float4>(terms));
}
#endif

// Floating-point atomics round in whatever order blocks arrive. Given `words`, terms are added as integers instead,
// whose sum has no order: one 64-bit word for float32, and for float64 a second that holds what the first leaves.
template <typename W>
struct Accumulator {
  static constexpr int kWords = sizeof(W) / 4;
  W* sums;
  unsigned long long* words;
  const double* bound;  // times `scale`, on the size of a term
  double scale;
  int headroom;  // the bits of the number of terms

  // Terms are multiplied by 2 to this power, which is the most that cannot overflow.
  __device__ int shift() const {
    int exponent;
    frexp(*bound * scale, &exponent);
    return 61 - headroom - exponent;
  }

  __device__ __noinline__ void add_as_integers(int64_t at, Vector<W, 4> terms) const {
    const int power = shift();
    for (int k = 0; k < 4; ++k) {
      const double scaled = ldexp(double(terms[k]), power), whole = rint(scaled);
      if (!(fabs(scaled) < 0x1p62)) {  // not finite, and such sums have no order either
        atomicAdd(sums + at + k, terms[k]);
        continue;
      }
      unsigned long long* word = words + (at + k) * kWords;
      atomicAdd(word, __double2ll_rn(whole));
      if (kWords == 2) atomicAdd(word + 1, __double2ll_rn(ldexp(scaled - whole, 61 - headroom)));
    }
  }

  __device__ void add(int64_t at, const Vector<W, 4>& terms) const {
    if (words) return add_as_integers(at, terms);
    add_atomically(sums + at, terms);
  }

  // Moves one element's integers into its sum, once all terms are in.
  __device__ void operator()(int64_t at) const {
    const long long* word = reinterpret_cast<const long long*>(words) + at * kWords;
    const double rest = kWords == 2 ? ldexp(double(word[kWords - 1]), headroom - 61) : 0;
    sums[at] += W(ldexp(double(word[0]) + rest, -shift()));
  }
};

}  // namespace geomops::correlation::lookup
