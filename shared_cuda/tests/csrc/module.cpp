#include "geomops/bind/module.h"

#include "probe.h"

PYBIND11_MODULE(_native, module) {
  using geomops::probe::Probe;
  geomops::bind::initialise(module);
  module.def("share_of", [](int count, int parts, int part, int unit) {
    const geomops::Share share = geomops::share_of(count, parts, part, unit);
    return std::pair(share.begin, share.end);
  });
  GEOMOPS_DEF(module, Probe, describe, "tensor");
  GEOMOPS_DEF(module, Probe, convert, "matrix", "like");
  GEOMOPS_DEF(module, Probe, sort, "keys", "largest_key");
  GEOMOPS_DEF(module, Probe, number, "marks");
  GEOMOPS_DEF(module, Probe, group_rows, "matrix");
  GEOMOPS_DEF(module, Probe, hash_groups, "values", "index", "groups");
}
