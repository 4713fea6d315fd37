#include "geomops/conv/entries_impl.h"
