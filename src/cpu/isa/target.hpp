// Compiles the functions between the two macros for an instruction set that the rest of the library may not assume.
//
// A flag for the whole file would also reach the inline functions that it shares with other files, and the linker could
// keep those copies. So all that kernels share is included here, ahead of the first macro.
#pragma once

#include "cpu/kernels.hpp"

#define NYBBLE_PRAGMA(...) _Pragma(#__VA_ARGS__)

#ifdef __clang__
#define NYBBLE_BEGIN_TARGET(features) \
  NYBBLE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define NYBBLE_END_TARGET NYBBLE_PRAGMA(clang attribute pop)
#else
#define NYBBLE_BEGIN_TARGET(features) NYBBLE_PRAGMA(GCC push_options) NYBBLE_PRAGMA(GCC target(features))
#define NYBBLE_END_TARGET NYBBLE_PRAGMA(GCC pop_options)
#endif
