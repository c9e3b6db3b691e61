// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

// Where an instruction has a mask of all lanes, GCC 12 warns about the form without one.
struct Avx512 : Vectors<16> {
  static constexpr int vectors = 2;
  static constexpr int x_rows = 8;
  static constexpr bool has_integers = true;
  static constexpr int byte_bias = 128;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats from_f16(const uint16_t* from) { return _mm512_maskz_cvtph_ps(0xffff, load_vector<__m256i>(from)); }
  static void to_f16(Floats values, uint16_t* to) {
    store_vector(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
  static Ints from_bytes(const uint8_t* from) {
    return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load_vector<__m128i>(from)));
  }
  static Floats look_up(Ints codes, const float* table) {
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(codes), _mm512_loadu_ps(table));
  }
  static Ints look_up(Ints codes, Ints table) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes))); }

  template <bool Wide>
  static Ints begin(int32_t start) {
    return broadcast<Ints>(start);
  }
  template <bool Wide>
  static Ints dot(Ints sums, Ints levels, Ints x) {
    // Given the intrinsic, GCC 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(x));
    return sums;
  }
  template <bool Wide>
  static Ints end(Ints sums, int32_t /*start*/) {
    return sums;
  }
};

}  // namespace nybble::impl::cpu
