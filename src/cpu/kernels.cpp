#include "cpu/kernels.hpp"

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nybble::impl::cpu {
namespace {

std::vector<Kernel> find_kernels() {
  std::vector<Kernel> kernels;
#if defined(__x86_64__)
  // Clang 14 has no names for F16C and AVX-VNNI.
  const auto cpuid = [](unsigned leaf, unsigned subleaf) {
    std::array<unsigned, 4> out{};
    __get_cpuid_count(leaf, subleaf, out.data(), &out[1], &out[2], &out[3]);
    return out;
  };
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (cpuid(1, 0)[2] & bit_F16C) != 0) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      if (system_has_amx()) kernels.push_back(amx_kernel);
      kernels.push_back(avx512_kernel);
    }
    if ((cpuid(7, 1)[0] & bit_AVXVNNI) != 0) kernels.push_back(avxvnni_kernel);
    kernels.push_back(avx2_kernel);
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) kernels.push_back(neondot_kernel);
  kernels.push_back(neon_kernel);
#endif
  kernels.push_back(portable_kernel);
  return kernels;
}

}  // namespace

PrefetchOrder fastest_prefetch_order() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return PrefetchOrder::two_halves;
#endif
  return PrefetchOrder::sequential;
}

std::span<const Kernel> usable_kernels() {
  static const auto& kernels = *new std::vector(find_kernels());  // never freed, so that it serves at exit too
  return kernels;
}

}  // namespace nybble::impl::cpu
