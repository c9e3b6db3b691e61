// A matrix as callers spell it.
#pragma once

#include <nybble/matrix.h>

#include "core/matrix.hpp"

namespace nybble::impl {

QuantizedMatrix matrix_from_arrays(const nybble_arrays& arrays);
nybble_arrays arrays_of(const QuantizedMatrix& matrix);

}  // namespace nybble::impl
