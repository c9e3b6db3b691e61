// AVX2, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <bool Vnni>
struct Avx2 : Vectors<8> {
  static constexpr int vectors = 2;
  static constexpr int x_rows = 4;
  static constexpr bool has_integers = true;
  static constexpr int byte_bias = Vnni ? 128 : 0;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats from_f16(const uint16_t* from) { return _mm256_cvtph_ps(load_vector<__m128i>(from)); }
  static void to_f16(Floats values, uint16_t* to) {
    store_vector(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static Ints from_bytes(const uint8_t* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
  static Floats look_up(Ints codes, const float* table) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(codes)),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), __m256i(codes)),
                            __m256(_mm256_slli_epi32(__m256i(codes), 28)));
  }
  static Ints look_up(Ints codes, Ints table) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes))); }

  // Without VNNI, products come in pairs of 16 bits. A whole block of nibbles fits those, so they are widened once.
  template <bool Wide>
  static Ints begin(int32_t start) {
    return Vnni || Wide ? broadcast<Ints>(start) : Ints{};
  }
  template <bool Wide>
  static Ints dot(Ints sums, Ints levels, Ints x) {
    // Given intrinsics, GCC 12 regroups the additions and runs out of registers, or copies each sum and back.
    if constexpr (Vnni) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(x));
    } else if constexpr (Wide) {
      // Unsigned levels of eight bits would saturate a pair, so their signs go to x.
      const __m256i signed_x = _mm256_sign_epi8(__m256i(x), __m256i(levels));
      asm("vpaddd %1, %0, %0"
          : "+x"(sums)
          : "x"(widen(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(levels)), signed_x))));
    } else {
      asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(__m256i(levels), __m256i(x))));
    }
    return sums;
  }
  template <bool Wide>
  static Ints end(Ints sums, int32_t start) {
    return Vnni || Wide ? sums : widen(__m256i(sums)) + start;
  }

  static Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }
};

}  // namespace nybble::impl::cpu
