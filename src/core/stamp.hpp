// The word that ties a blob to its descriptor. Each matrix of a blob ends with one, and whatever reads the blob
// compares it with the descriptor's. Attaching cannot: the blob may be written later, and rewritten at any time.
#pragma once

#include <cstdint>

namespace nybble::impl {

// A hash of the descriptor, but for the lowest bit, which says that the scales are close.
using Stamp = uint64_t;
inline constexpr Stamp close_scales_bit = 1;

// Close scales only allow a faster kernel, so a reader that does not count on them takes either.
constexpr bool stamp_fits(Stamp found, Stamp wanted, bool needs_close_scales = false) {
  return (found | close_scales_bit) == (wanted | close_scales_bit) &&
         (!needs_close_scales || (found & close_scales_bit) != 0);
}

}  // namespace nybble::impl
