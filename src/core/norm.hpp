#pragma once

#include "core/view.hpp"

namespace nybble::impl {

// See nybble/norm.h. Kernels take it by value.
struct Norm {
  View x;
  View weight;
  View y;
  View residual;  // empty if there is none
  float epsilon;
  float weight_offset;
};

}  // namespace nybble::impl
