// Reads a conv::HeldTable from the Python object that holds it, which is a `Direction` of engine/direction.py.
#pragma once

#include "geomops/bind/tensor.h"
#include "geomops/conv/entries.h"

template <>
struct pybind11::detail::type_caster<geomops::conv::HeldTable> {
  PYBIND11_TYPE_CASTER(geomops::conv::HeldTable, const_name("Direction"));

  // Nothing is remembered between calls, since torch may move a tensor's memory.
  bool load(handle holder, bool) {
    using geomops::OptionalTensor, geomops::Tensor;
    static const handle neighbours = intern("neighbours"), order = intern("order"), input_rows = intern("input_rows"),
                        plans = intern("plans"), plan_for = intern("plan_for");
    entries_ = holder.attr(neighbours);
    static_cast<Tensor&>(value) = entries_.cast<Tensor>();
    value.order = holder.attr(order).cast<OptionalTensor>();
    value.input_rows = holder.attr(input_rows).cast<int64_t>();
    value.plan_for = [holder](int groups, int patience) {
      const gil_scoped_acquire gil;
      const handle kept = PyDict_GetItem(holder.attr(plans).ptr(), int_(groups).ptr());
      const object plan = kept ? reinterpret_borrow<object>(kept) : holder.attr(plan_for)(groups, patience);
      return plan.cast<OptionalTensor>();
    };
    return true;
  }

 private:
  static handle intern(const char* text) { return PyUnicode_InternFromString(text); }

  object entries_;  // another thread may replace the holder's
};
