// Armv8.2 with dot products: Cortex-A55 and A75, Neoverse N1, and later.
#include <arm_neon.h>

#include "cpu/isa/target.hpp"

NYBBLE_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#include "cpu/isa/neon.hpp"
#include "cpu/kernel/vector_kernel.hpp"

namespace nybble::impl::cpu {

constinit const Kernel neondot_kernel = kernel_for<Neon<true>>("neondot");

}  // namespace nybble::impl::cpu
NYBBLE_END_TARGET
