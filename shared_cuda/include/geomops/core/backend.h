// Where a call runs. An entry point is a template over Cpu and Cuda. Its source is compiled once by the host
// compiler and once by nvcc, and each instantiates it for its own `Backend`.
#pragma once

#include <ostream>

struct CUstream_st;

namespace geomops {

struct Device {
  int cuda_index = -1;

  bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(Device other) const { return cuda_index == other.cuda_index; }
};

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.cuda_index : out << "cpu";
}

struct Cpu {
  Device device;
  int threads;
};

// `device` is current for as long as the entry point runs.
struct Cuda {
  Device device;
  CUstream_st* stream;
};

#ifdef __CUDACC__
using Backend = Cuda;
#else
using Backend = Cpu;
#endif

}  // namespace geomops
