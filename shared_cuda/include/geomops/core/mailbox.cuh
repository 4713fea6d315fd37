// How a kernel hands a few values to the host. It writes straight into mapped host memory, which takes half
// the time of copying them from the device afterwards.
#pragma once

#include <mutex>
#include <vector>

#include "geomops/core/launch.cuh"

namespace geomops {

class Mailbox {
 public:
  static constexpr int kBytes = 16 << 10;

  explicit Mailbox(const Cuda& on) : stream_(on.stream) {
    cudaStreamCaptureStatus capture;
    check_cuda(cudaStreamIsCapturing(stream_, &capture));
    if (capture != cudaStreamCaptureStatusNone) {
      fail<std::runtime_error>(
          "the size of this result depends on the data, so the call waits for the device "
          "and cannot be captured in a CUDA graph");
    }
    const std::lock_guard lock(pool().mutex);
    if (pool().spare.empty()) {
      check_cuda(cudaHostAlloc(&data_, kBytes, cudaHostAllocMapped | cudaHostAllocPortable));
    } else {
      data_ = pool().spare.back();
      pool().spare.pop_back();
    }
  }
  Mailbox(const Mailbox&) = delete;
  ~Mailbox() {
    const std::lock_guard lock(pool().mutex);
    pool().spare.push_back(data_);
  }

  template <typename T>
  T* address() const {
    return static_cast<T*>(data_);
  }

  // Waits for the stream.
  template <typename T>
  const T* read() const {
    check_cuda(cudaStreamSynchronize(stream_));
    return address<T>();
  }

 private:
  // Freeing mapped memory would wait for the whole device, so buffers are kept: one for each concurrent call.
  struct Pool {
    std::mutex mutex;
    std::vector<void*> spare;
  };
  static Pool& pool() {
    static Pool& instance = *new Pool;
    return instance;
  }

  cudaStream_t stream_;
  void* data_;
};

}  // namespace geomops
