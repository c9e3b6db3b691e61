// Cascade Lake, Ice Lake and Zen 4, and later.
#include <immintrin.h>

#include "cpu/isa/target.hpp"

NYBBLE_BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,fma,f16c")
#include "cpu/isa/avx512.hpp"
#include "cpu/kernel/vector_kernel.hpp"

namespace nybble::impl::cpu {

constinit const Kernel avx512_kernel = kernel_for<Avx512>("avx512");

}  // namespace nybble::impl::cpu
NYBBLE_END_TARGET
