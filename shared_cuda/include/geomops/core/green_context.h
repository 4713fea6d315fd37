// A green context gives its streams only some of a chip's multiprocessors. Only the driver can say how many, and
// toolkits before 12.4 do not declare the two functions that do, so they are declared and looked up here.
#pragma once

#include <dlfcn.h>

#include <optional>

#include "geomops/core/backend.h"

namespace geomops {
namespace detail {

// Version 1 of CUdevResource.
struct alignas(8) DeviceResource {
  static constexpr int kMultiprocessors = 1;
  int type;
  char internal[92];
  int count;
  char rest[44];
};

template <typename Function>
Function* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

}  // namespace detail

// Empty unless the stream belongs to a green context.
inline std::optional<int> green_multiprocessors(const Cuda& on) {
  using detail::DeviceResource, detail::driver_function;
  static const auto context_of = driver_function<int(CUstream_st*, void**)>("cuStreamGetGreenCtx");
  static const auto resource_of = driver_function<int(void*, DeviceResource*, int)>("cuGreenCtxGetDevResource");
  void* context = nullptr;
  if (!context_of || !resource_of || context_of(on.stream, &context) != 0 || !context) return {};
  DeviceResource resource{};
  if (resource_of(context, &resource, DeviceResource::kMultiprocessors) != 0) return {};
  return resource.count;
}

}  // namespace geomops
