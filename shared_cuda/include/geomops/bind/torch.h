// torch, as a Python module. Nothing here depends on its C++ ABI, so one binary serves every release.
// All of it needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

#include "geomops/bind/dlpack.h"
#include "geomops/core/tensor.h"

namespace geomops::bind {

namespace py = pybind11;

// Quicker ways to the memory of the current GPU, which runtime/watchers.py describes. Any may be None.
struct CudaShortcuts {
  py::object empty = py::none(), allocate = py::none(), free = py::none();
};

class Torch {
 public:
  CudaShortcuts cuda_shortcuts;

  // First called while the extension is imported, and never destroyed: it may outlive the interpreter.
  static Torch& get() {
    static Torch& instance = *new Torch;
    return instance;
  }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  Tensor read(py::handle object) const {
    Tensor tensor = exchange_ ? read_exchange(object) : read_attributes(object);
    require(tensor.data || tensor.shape.elements() == 0, "a tensor of shape ", tensor.shape, " has no memory");
    return tensor;
  }

  py::object empty(Device device, Dtype dtype, const Shape& shape) {
    require(dtype != Dtype::other, "a result would have an unsupported dtype");
    py::tuple sizes(shape.axes), strides(shape.axes);
    int64_t stride = 1;
    for (int axis = shape.axes - 1; axis >= 0; --axis) {
      PyTuple_SET_ITEM(sizes.ptr(), axis, PyLong_FromLongLong(shape[axis]));
      PyTuple_SET_ITEM(strides.ptr(), axis, PyLong_FromLongLong(stride));
      require(!__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride), "a result of shape ", shape,
              " is too large");
    }
    PyObject* const args[] = {sizes.ptr(), strides.ptr(), dtypes_[static_cast<int>(dtype)].ptr(),
                              device_object(device).ptr()};
    if (device.is_cuda() && !cuda_shortcuts.empty.is_none()) return call(cuda_shortcuts.empty, args, 3, {});
    // empty_strided parses its arguments in little more than half the time that empty does.
    return call(empty_strided_, args, 2, dtype_and_device_);
  }

  // Unlike torch.empty, this is not filled in deterministic mode. The class's __init__ is Python that does nothing.
  py::object storage(Device device, int64_t bytes, void** data) {
    const py::int_ size(bytes);
    PyObject* const args[] = {storage_type_.ptr(), size.ptr(), device_object(device).ptr()};
    py::object storage = call(new_storage_, args, 2, device_only_);
    *data = data_pointer(storage);
    return storage;
  }

  // Bytes for use on the current stream, or null if there is no shortcut.
  void* allocate(Device device, int64_t bytes) const {
    if (!device.is_cuda() || cuda_shortcuts.allocate.is_none() || cuda_shortcuts.free.is_none()) return nullptr;
    const py::int_ size(bytes), stream(reinterpret_cast<uintptr_t>(current_stream(device)));
    PyObject* const args[] = {size.ptr(), stream.ptr()};
    return PyLong_AsVoidPtr(call(cuda_shortcuts.allocate, args, 2, {}).ptr());
  }

  void free(void* data) const noexcept {
    try {
      cuda_shortcuts.free(reinterpret_cast<uintptr_t>(data));
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(cuda_shortcuts.free);
    }
  }

  // Asked at every call, which also makes a new Python thread adopt torch's setting.
  int threads() const { return get_num_threads_().cast<int>(); }

  bool deterministic() const { return deterministic_().cast<bool>(); }

  CUstream_st* current_stream(Device device) const {
    void* stream = nullptr;
    if (!exchange_) {
      stream = PyLong_AsVoidPtr(cuda_.attr("current_stream")(device.cuda_index).attr("cuda_stream").ptr());
    } else if (exchange_->current_stream(dlpack::kCuda, device.cuda_index, &stream) != 0) {
      throw py::error_already_set();
    }
    return static_cast<CUstream_st*>(stream);
  }

  bool is_current(Device device) {
    if (gpus_ == 0) gpus_ = cuda_.attr("device_count")().cast<int>();
    return gpus_ == 1 || cuda_.attr("current_device")().cast<int>() == device.cuda_index;
  }

  py::object device_context(Device device) const { return cuda_.attr("device")(device.cuda_index); }

 private:
  Torch() {
    for (const char* name : kDtypeNames) dtypes_.push_back(module_.attr(name));
    const py::object capsule = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
    auto* exchange = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (exchange && exchange->major != 1) exchange = exchange->older;
    if (exchange && exchange->view) exchange_ = exchange;
  }

  static py::object intern(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  static py::object call(py::handle function, PyObject* const* args, int positional, py::handle keywords) {
    PyObject* const result = PyObject_Vectorcall(function.ptr(), args, positional, keywords.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static void require_few_axes(int64_t axes) {
    require(axes <= kMaxAxes, "a tensor has ", axes, " axes, expected at most ", kMaxAxes);
  }

  [[noreturn]] static void refuse_device(py::handle object) {
    fail<std::runtime_error>("a tensor is on ", std::string(py::str(object.attr("device"))),
                             ", expected the CPU or CUDA");
  }

  void* data_pointer(py::handle object) const { return PyLong_AsVoidPtr(object.attr(data_ptr_)().ptr()); }

  py::handle device_object(Device device) {
    while (static_cast<int>(devices_.size()) <= device.cuda_index + 1) {
      const int index = static_cast<int>(devices_.size()) - 1;
      devices_.push_back(index < 0 ? module_.attr("device")("cpu") : module_.attr("device")("cuda", index));
    }
    return devices_[device.cuda_index + 1];
  }

  Tensor read_exchange(py::handle object) const {
    dlpack::View view;
    if (exchange_->view(object.ptr(), &view) != 0) throw py::error_already_set();
    require_few_axes(view.axes);
    Tensor tensor;
    if (view.device_type == dlpack::kCuda) {
      tensor.device.cuda_index = view.device_index;
    } else if (view.device_type != dlpack::kCpu && view.device_type != dlpack::kPinnedCpu) {
      refuse_device(object);
    }
    tensor.data = static_cast<char*>(view.data) + view.byte_offset;
    tensor.dtype = dlpack::dtype_of(view);
    tensor.shape.axes = view.axes;
    std::copy_n(view.sizes, view.axes, tensor.shape.sizes);
    std::copy_n(view.strides, view.axes, tensor.strides);
    return tensor;
  }

  Tensor read_attributes(py::handle object) const {
    const py::tuple sizes = object.attr("shape"), strides = object.attr("stride")();
    require_few_axes(sizes.size());
    Tensor tensor;
    if (object.attr("is_cuda").cast<bool>()) {
      tensor.device.cuda_index = object.attr("get_device")().cast<int>();
    } else if (!object.attr("is_cpu").cast<bool>()) {
      refuse_device(object);
    }
    tensor.data = data_pointer(object);
    const py::object dtype = object.attr("dtype");
    const auto known = std::find_if(dtypes_.begin(), dtypes_.end(), [&](py::handle each) { return each.is(dtype); });
    tensor.dtype = static_cast<Dtype>(known - dtypes_.begin());
    tensor.shape.axes = static_cast<int>(sizes.size());
    for (int axis = 0; axis < tensor.shape.axes; ++axis) {
      tensor.shape.sizes[axis] = sizes[axis].cast<int64_t>();
      tensor.strides[axis] = strides[axis].cast<int64_t>();
    }
    return tensor;
  }

  const py::object module_ = py::module_::import("torch"), cuda_ = module_.attr("cuda");
  const py::object tensor_type_ = module_.attr("Tensor"), storage_type_ = module_.attr("UntypedStorage");
  const py::object new_storage_ = storage_type_.attr("__new__");
  const py::object empty_strided_ = module_.attr("empty_strided"), get_num_threads_ = module_.attr("get_num_threads");
  const py::object deterministic_ = module_.attr("are_deterministic_algorithms_enabled");
  const py::object data_ptr_ = intern("data_ptr");
  const py::object dtype_and_device_ = py::make_tuple(intern("dtype"), intern("device"));
  const py::object device_only_ = py::make_tuple(intern("device"));
  std::vector<py::object> dtypes_, devices_;
  const dlpack::Exchange* exchange_ = nullptr;
  int gpus_ = 0;  // until first asked
};

}  // namespace geomops::bind
