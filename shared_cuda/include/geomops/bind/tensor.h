// torch.Tensor <-> Tensor, and the definitions of the `host` functions. Include it in one source file only.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "geomops/bind/torch.h"

namespace geomops::host {

// A large CPU allocation is always fresh memory, and faulting it in 4 KiB at a time takes longer than most ops do.
inline void prefer_huge_pages([[maybe_unused]] Device device, [[maybe_unused]] void* data,
                              [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (device.is_cuda() || bytes < 32 << 20) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), begin = round_up(address, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Release::operator()(void* object) const {
  const pybind11::gil_scoped_acquire gil;
  if (is_bare_memory) return bind::Torch::get().free(object);
  Py_DECREF(static_cast<PyObject*>(object));
}

Tensor allocate_tensor(Device device, Dtype dtype, const Shape& shape) {
  const pybind11::gil_scoped_acquire gil;
  pybind11::object object = bind::Torch::get().empty(device, dtype, shape);
  Tensor tensor = bind::Torch::get().read(object);
  prefer_huge_pages(device, tensor.data, shape.elements() * size_of(dtype));
  tensor.owner.reset(object.release().ptr());
  return tensor;
}

Owner allocate_bytes(Device device, int64_t bytes, void** data) {
  const pybind11::gil_scoped_acquire gil;
  if ((*data = bind::Torch::get().allocate(device, bytes))) return Owner(*data, Release{true});
  Owner owner(bind::Torch::get().storage(device, bytes, data).release().ptr());
  prefer_huge_pages(device, *data, bytes);
  return owner;
}

bool is_deterministic() {
  const pybind11::gil_scoped_acquire gil;
  return bind::Torch::get().deterministic();
}

}  // namespace geomops::host

template <>
struct pybind11::detail::type_caster<geomops::Tensor> {
  PYBIND11_TYPE_CASTER(geomops::Tensor, const_name("torch.Tensor"));

  bool load(handle object, bool) {
    const geomops::bind::Torch& torch = geomops::bind::Torch::get();
    if (!torch.is_tensor(object)) return false;
    value = torch.read(object);
    return true;
  }

  static handle cast(geomops::Tensor&& tensor, return_value_policy, handle) {
    return static_cast<PyObject*>(tensor.owner.release());
  }
};
