// What a package's module.cpp needs: initialise(), then GEOMOPS_DEF for each entry point.
#pragma once

#include <array>

#include "geomops/bind/tensor.h"

#ifdef GEOMOPS_CUDA_ARCHITECTURES
#include <cuda_runtime_api.h>
#endif

namespace geomops::bind {

// The device of a call's tensors, which must agree.
class CommonDevice {
 public:
  void add(const Tensor& tensor, const char* name) {
    if (!first_name_) first_name_ = name, device_ = tensor.device;
    if (tensor.device == device_) return;
    fail<std::runtime_error>(name, " is on ", tensor.device, ", expected the same device as ", first_name_, ", ",
                             device_);
  }
  void add(const OptionalTensor& tensor, const char* name) {
    if (tensor) add(*tensor, name);
  }
  template <typename Other>
  void add([[maybe_unused]] const Other& other, [[maybe_unused]] const char* name) {
    if constexpr (std::is_base_of_v<Tensor, Other>) add(static_cast<const Tensor&>(other), name);
  }

  Device get() const { return device_; }

 private:
  Device device_;
  const char* first_name_ = nullptr;
};

#ifdef GEOMOPS_CUDA_ARCHITECTURES

// Makes a device current. torch does the switching, since it can switch back without creating a context on a
// device that the program never uses. Until it has that context, torch's current device is not the runtime's, and its
// next allocation would move the runtime there. So both must agree before the switch is left out.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) {
    int current = -1;
    if (cudaGetDevice(&current) == cudaSuccess && current == device.cuda_index && Torch::get().is_current(device))
      return;
    context_ = Torch::get().device_context(device);
    context_.attr("__enter__")();
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (!context_) return;
    try {
      context_.attr("__exit__")(py::none(), py::none(), py::none());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(context_);
    }
  }

 private:
  py::object context_;
};

#endif

// Binds an entry point, which runs without the GIL on the backend of its tensors. `names` are its arguments'.
template <auto kOnCuda, typename Result, typename... Args>
void def(py::module_& module, const char* name, Result (*on_cpu)(const Cpu&, Args...),
         const std::array<const char*, sizeof...(Args)>& names) {
  module.def(name, [on_cpu, names](Args... args) -> Result {
    CommonDevice common;
    auto each_name = names.begin();
    (common.add(args, *each_name++), ...);
    const Device device = common.get();
    if (!device.is_cuda()) {
      const Cpu on{device, Torch::get().threads()};
      const py::gil_scoped_release unlocked;
      return on_cpu(on, args...);
    }
#ifdef GEOMOPS_CUDA_ARCHITECTURES
    const DeviceGuard guard(device);
    const Cuda on{device, Torch::get().current_stream(device)};
    const py::gil_scoped_release unlocked;
    return kOnCuda(on, args...);
#else
    fail<std::runtime_error>(
        "a tensor is on ", device, ", but this package was built without CUDA. Put nvcc on the PATH (or set ",
        "CUDA_HOME) and install it again with GEOMOPS_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir");
#endif
  });
}

inline void initialise(py::module_& module) {
  Torch::get();
  module.def("allocate_with", [](py::object empty, py::object allocate, py::object free) {
    Torch::get().cuda_shortcuts = {empty, allocate, free};
  });
#ifdef GEOMOPS_CUDA_ARCHITECTURES
  module.attr("cuda_architectures") = GEOMOPS_CUDA_ARCHITECTURES;
#else
  module.attr("cuda_architectures") = "";
#endif
}

}  // namespace geomops::bind

#ifdef GEOMOPS_CUDA_ARCHITECTURES
#define GEOMOPS_ON_CUDA(Entries, name) &Entries<::geomops::Cuda>::name
#else
#define GEOMOPS_ON_CUDA(Entries, name) nullptr
#endif

// Binds the static function Entries<Backend>::name. The strings name its arguments in error messages.
#define GEOMOPS_DEF(module, Entries, name, ...) \
  ::geomops::bind::def<GEOMOPS_ON_CUDA(Entries, name)>(module, #name, &Entries<::geomops::Cpu>::name, {__VA_ARGS__})
