// A few values on their way between the host and a kernel.
#pragma once

#include <algorithm>
#include <vector>

#include "geomops/core/upload.h"

#ifdef __CUDACC__
#include "geomops/core/mailbox.cuh"
#endif

namespace geomops::spc {

// What a kernel sees of an Upload. The first value travels with the launch, so a batch of one needs no copy.
template <typename T>
struct Uploaded {
  T first;
  const T* all;
  int size;

  GEOMOPS_HD const T& operator[](int i) const { return i == 0 ? first : all[i]; }

  // The place of the last value whose key(value) is at most `bound`. Keys ascend, and the first is such a one.
  template <typename Key>
  GEOMOPS_HD int last_up_to(int bound, const Key& key) const {
    int low = 0;
    for (int high = size - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      key(all[middle]) <= bound ? low = middle : high = middle - 1;
    }
    return low;
  }
};

// Owns the values of an Uploaded.
template <typename T>
class Upload {
 public:
  template <typename On>
  Upload(const On& on, const std::vector<T>& values) {
    const int size = checked_count(values.size(), "items");
    if (size > 1) memory_ = upload(on, values);
    view_ = {size ? values[0] : T{}, memory_.data(), size};
  }

  const Uploaded<T>& view() const { return view_; }

 private:
  Scratch<T> memory_;
  Uploaded<T> view_;
};

// Values that start as zeros, which kernels write at address() and the host then read()s, waiting for the device.
template <typename On, typename T>
class Readback;

template <typename T>
class Readback<Cpu, T> {
 public:
  Readback(const Cpu&, int64_t count) : values_(count) {}

  T* address() { return values_.data(); }
  std::vector<T> read() const { return values_; }

 private:
  std::vector<T> values_;
};

#ifdef __CUDACC__

template <typename T>
class Readback<Cuda, T> {
 public:
  Readback(const Cuda& on, int64_t count) : stream_(on.stream), mailbox_(on), count_(count) {
    if (count * sizeof(T) <= Mailbox::kBytes) {
      std::fill_n(mailbox_.address<T>(), count, T{});
    } else {
      overflow_ = Scratch<T>(on, count);
      zero(on, overflow_.data(), count);
    }
  }

  T* address() { return overflow_.data() ? overflow_.data() : mailbox_.address<T>(); }

  std::vector<T> read() const {
    std::vector<T> values(count_);
    if (overflow_.data()) {
      check_cuda(cudaMemcpyAsync(values.data(), overflow_.data(), count_ * sizeof(T), cudaMemcpyDeviceToHost, stream_));
    }
    const T* posted = mailbox_.read<T>();
    if (!overflow_.data()) std::copy_n(posted, count_, values.begin());
    return values;
  }

 private:
  cudaStream_t stream_;
  Mailbox mailbox_;
  Scratch<T> overflow_;
  int64_t count_;
};

#endif

}  // namespace geomops::spc
