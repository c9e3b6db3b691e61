// What a plan knows of a GPU. All of it is what the device or its driver reports.
#pragma once

#include <array>

#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

// What the kernels may use. A GPU runs its own and all that follow it.
enum class Arch {
  hopper,     // wgmma, and all of the next
  blackwell,  // TMA, clusters and PDL
  ampere,     // mma.sync and cp.async
  fallback    // no tensor cores
};
inline constexpr std::array<const char*, 4> arch_names{"hopper", "blackwell", "ampere", "fallback"};

constexpr bool has_tma(Arch arch) { return arch <= Arch::blackwell; }
constexpr bool has_pdl(Arch arch) { return arch <= Arch::blackwell; }
constexpr bool has_clusters(Arch arch) { return arch <= Arch::blackwell; }

inline constexpr int max_ctas_per_sm = 3;

struct Gpu {
  // A cluster lies within one GPC, so SMs are left over. On a small GPU or a MIG slice, a large one may not fit at all.
  // Without clusters, this counts sets of as many CTAs.
  constexpr int clusters_at_once(int split_k, int ctas_per_sm = 1) const {
    return split_k == 1 || !has_clusters(arch) ? sms * ctas_per_sm / split_k : clusters[ctas_per_sm - 1][split_k - 2];
  }
  constexpr bool can_split(int split_k) const { return clusters_at_once(split_k) > 0; }

  constexpr float clocks(float nanoseconds) const { return nanoseconds * static_cast<float>(megahertz) / 1000; }

  bool operator==(const Gpu&) const = default;

  Arch arch;
  int sms;
  int shared_bytes;            // of one SM
  int memory_bytes_per_clock;  // the peak of the whole device, by the SMs' clock
  int megahertz;               // of the SMs
  std::array<std::array<int, max_split_k - 1>, max_ctas_per_sm> clusters = {};  // of 2 CTAs and more
};

}  // namespace nybble::impl::cuda
