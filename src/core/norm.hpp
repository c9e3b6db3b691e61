#pragma once

#include "core/view.hpp"

namespace nybble::impl {

// See nybble/norm.h. Kernels take it by value.
struct Norm {
  View x;
  View weight;
  View y;
  View residual;  // these two are empty if there is none
  View sum;
  float epsilon;
  float weight_offset;
};

}  // namespace nybble::impl
