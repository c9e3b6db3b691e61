// Every 64-bit Arm.
#include "cpu/isa/neon.hpp"

#include "cpu/kernel/vector_kernel.hpp"
#include "cpu/kernels.hpp"

namespace nybble::impl::cpu {

constinit const Kernel neon_kernel = kernel_for<Neon<false>>("neon");

}  // namespace nybble::impl::cpu
