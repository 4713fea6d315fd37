// torch.Tensor <-> Tensor, and the definitions of the `host` functions. Include it in one source file only.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "geomops/bind/torch.h"

namespace geomops::host {

void Release::operator()(void* object) const {
  const pybind11::gil_scoped_acquire gil;
  Py_DECREF(static_cast<PyObject*>(object));
}

Tensor allocate_tensor(Device device, Dtype dtype, const Shape& shape) {
  const pybind11::gil_scoped_acquire gil;
  pybind11::object object = bind::Torch::get().empty(device, dtype, shape);
  Tensor tensor = bind::Torch::get().read(object);
  tensor.owner.reset(object.release().ptr());
  return tensor;
}

Owner allocate_bytes(Device device, int64_t bytes, void** data) {
  const pybind11::gil_scoped_acquire gil;
  return Owner(bind::Torch::get().storage(device, bytes, data).release().ptr());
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
