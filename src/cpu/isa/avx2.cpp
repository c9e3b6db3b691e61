// Haswell and Zen, and later.
#include <immintrin.h>

#include "cpu/isa/target.hpp"

NYBBLE_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/isa/avx2.hpp"
#include "cpu/kernel/vector_kernel.hpp"

namespace nybble::impl::cpu {

constinit const Kernel avx2_kernel = kernel_for<Avx2<false>>("avx2");

}  // namespace nybble::impl::cpu
NYBBLE_END_TARGET
