#include "geomops/bind/module.h"

#include "correlation.h"
#include "lookup.h"

PYBIND11_MODULE(_native, module) {
  using geomops::correlation::Correlation;
  using geomops::correlation::Lookup;
  geomops::bind::initialise(module);
  GEOMOPS_DEF(module, Correlation, forward, "input1", "input2", "settings", "tf32");
  GEOMOPS_DEF(module, Correlation, backward, "grad", "input1", "input2", "settings", "want1", "want2", "tf32");
  GEOMOPS_DEF(module, Lookup, pack, "the map", "levels", "flat", "by_slab");
  GEOMOPS_DEF(module, Lookup, unpack, "grad", "the map", "shape", "levels", "flat");
  GEOMOPS_DEF(module, Lookup, pool_volume, "the volume", "height", "width", "levels", "flat");
  GEOMOPS_DEF(module, Lookup, look_up, "fmap1", "fmap2", "the volume", "coords", "settings", "scale", "slope", "tf32");
  GEOMOPS_DEF(module, Lookup, look_up_backward, "grads", "coords", "fmap1", "fmap2", "settings", "scale", "want1",
              "want2", "tf32", "the bound");
}
