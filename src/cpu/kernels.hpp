// One kernel, compiled for each instruction set.
#pragma once

#include <span>

#include "cpu/job.hpp"

namespace nybble::impl::cpu {

extern const Kernel amx_kernel;
extern const Kernel avx512_kernel;
extern const Kernel avxvnni_kernel;
extern const Kernel avx2_kernel;
extern const Kernel neondot_kernel;
extern const Kernel neon_kernel;
extern const Kernel portable_kernel;

bool system_has_amx();

// Those that this processor runs, the fastest first.
std::span<const Kernel> usable_kernels();

}  // namespace nybble::impl::cpu
