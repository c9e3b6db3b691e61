// Alder Lake and later desktop processors of Intel's, which have VNNI but no AVX-512.
#include <immintrin.h>

#include "cpu/isa/target.hpp"

NYBBLE_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "cpu/isa/avx2.hpp"
#include "cpu/kernel/vector_kernel.hpp"

namespace nybble::impl::cpu {

constinit const Kernel avxvnni_kernel = kernel_for<Avx2<true>>("avxvnni");

}  // namespace nybble::impl::cpu
NYBBLE_END_TARGET
