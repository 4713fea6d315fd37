// Errors. The bindings turn invalid_argument into ValueError and out_of_range into IndexError.
#pragma once

#include <cassert>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#include "geomops/core/macros.h"

namespace geomops {

// Rows, groups and channels are numbered in 32 bits, with room to round a count up to whole tiles.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 24);

template <typename Error, typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) fail<std::invalid_argument>(message...);
}

inline int checked_count(int64_t count, const char* what) {
  require(count >= 0 && count <= kMaxCount, "the number of ", what, " is ", count, ", expected 0 to ", kMaxCount);
  return static_cast<int>(count);
}

// Returns `index` if 0 <= index < size. Otherwise the host throws and the device asserts, which stops the
// kernel before it can use the index.
GEOMOPS_HD int64_t checked_index(int64_t index, int64_t size, const char* name, int64_t position) {
  if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(size)) {
#ifdef __CUDA_ARCH__
    __assert_fail("index out of range; run on the CPU to see which", __FILE__, __LINE__, name);
#else
    // Copies are passed, so that a hot loop need not keep its variables in memory for this call.
    fail<std::out_of_range>(+name, "[", +position, "] has the value ", +index, ", expected at least 0 and below ",
                            +size);
#endif
  }
  return index;
}

}  // namespace geomops
