#include "geomops/bind/module.h"

#include "correlation.h"

PYBIND11_MODULE(_native, module) {
  using geomops::correlation::Correlation;
  geomops::bind::initialise(module);
  GEOMOPS_DEF(module, Correlation, forward, "input1", "input2", "settings", "tf32");
  GEOMOPS_DEF(module, Correlation, backward, "grad", "input1", "input2", "settings", "want1", "want2", "tf32");
}
