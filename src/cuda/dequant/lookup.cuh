// Tables in shared memory, which make every table of levels and every type of subscale cost the same:
//
//   subscales   [byte]         an f32
//   levels      [byte][lane]   the two codes in that byte, as one register of an operand
//
// Each lane has a copy of the levels in a bank of its own, so no lookup waits for another. An address is a dot product
// of the word's bytes with one pitch and three zeros, which is one instruction. So a word takes eight, where picking
// from registers with byte permutes takes twenty.
#pragma once

#include "cuda/dequant/operand.cuh"
#include "cuda/layout/layout.hpp"
#include "cuda/layout/limits.hpp"
#include "cuda/ptx/shared_memory.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"

namespace nybble::impl::cuda {

__device__ inline const Lookups& lookups_of(const Weights& w) {
  return *reinterpret_cast<const Lookups*>(w.blob + w.layout.lookups_offset());
}

// Such a codec needs no lookup, and has no subscales.
template <class Codec>
inline constexpr bool has_plain_scales = Codec::family == Family::zero_point&& Codec::Codes::bits == 4;

class SharedLookups {
 public:
  __device__ SharedLookups(ptx::SharedAddress address, int lane)
      : subscales_(address), levels_(address + subscale_lookup_bytes + lane * 4) {}

  // For one thread: asks L2 for what `fill` reads.
  template <class Codec>
  __device__ static void prefetch(const Weights& w) {
    if (!has_plain_scales<Codec> && w.layout.has_lookups()) ptx::tma_prefetch(&lookups_of(w), sizeof(Lookups));
  }

  // For all the consumer threads of a CTA.
  template <class Operand, class Codec>
  __device__ static void fill(const Weights& w, ptx::SharedAddress address, int thread, int threads) {
    if (has_plain_scales<Codec> || !w.layout.has_lookups()) return;
    const Lookups& lookups = lookups_of(w);
    float level = lookups.levels[thread % 16] / Operand::unit;
    if (w.remainders) level -= __low2float(Operand::round(level, 0));
#pragma unroll 2
    for (int at = thread * 16; at < subscale_lookup_bytes; at += threads * 16) {
      const float* four = &lookups.subscales[at / 4];
      ptx::store_floats(address + at, {four[0], four[1], four[2], four[3]});
    }
    if constexpr (Codec::family == Family::table) {
#pragma unroll 4
      for (int at = thread * 16; at < level_lookup_bytes; at += threads * 16) {
        const unsigned byte = at / pitch;
        const auto pair = Operand::round(__shfl_sync(~0U, level, byte % 16), __shfl_sync(~0U, level, byte / 16));
        const auto bits = reinterpret_cast<const float&>(pair);
        ptx::store_floats(address + subscale_lookup_bytes + at, {bits, bits, bits, bits});
      }
    }
    ptx::sync_threads(threads);
  }

  __device__ float subscale(uint32_t bytes, int which) const {
    return __uint_as_float(ptx::load_word(__dp4a(bytes, 4U << 8 * which, subscales_)));
  }

  __device__ void levels(uint32_t word, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = ptx::load_word(__dp4a(word, pitch << 8 * (i % 2 * 2 + i / 2), levels_));
  }

 private:
  static constexpr uint32_t pitch = warp_lanes * 4;
  static_assert(level_lookup_bytes == 256 * pitch);

  ptx::SharedAddress subscales_;
  ptx::SharedAddress levels_;
};

}  // namespace nybble::impl::cuda
