// Loads and stores of shared memory.
#pragma once

#include <cstdint>

namespace nybble::impl::cuda::ptx {

// Shared memory is addressed in 32 bits, which halves the registers and arithmetic that pointers cost.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint32_t load_word(SharedAddress from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

__device__ inline void load_words(uint32_t (&words)[4], SharedAddress from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

__device__ inline void store_word(SharedAddress to, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

__device__ inline void store_two_words(SharedAddress to, uint32_t first, uint32_t second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(first), "r"(second) : "memory");
}

__device__ inline void store_floats(SharedAddress to, const float (&values)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

// These are predicated, where the compiler would branch and so cut an unrolled loop into pieces.
__device__ inline uint32_t load_word_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

__device__ inline uint32_t load_half_word_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u16 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

__device__ inline uint32_t load_byte_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u8 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

// Four f32, f16 or bf16 numbers, as floats.
__device__ inline void load_floats(float (&values)[4], SharedAddress from, bool f32, bool f16) {
  asm volatile(
      "{ .reg .pred f32, f16; .reg .b32 w0, w1; .reg .b16 h0, h1, h2, h3;"
      "  setp.ne.b32 f32, %5, 0; setp.ne.b32 f16, %6, 0;"
      "  ld.shared.v2.b32 {w0, w1}, [%4]; mov.b32 {h0, h1}, w0; mov.b32 {h2, h3}, w1;"
      "  shl.b32 %0, w0, 16; and.b32 %1, w0, 0xffff0000; shl.b32 %2, w1, 16; and.b32 %3, w1, 0xffff0000;"
      "  @f16 cvt.f32.f16 %0, h0; @f16 cvt.f32.f16 %1, h1; @f16 cvt.f32.f16 %2, h2; @f16 cvt.f32.f16 %3, h3;"
      "  @f32 ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
      : "r"(from), "r"(static_cast<int>(f32)), "r"(static_cast<int>(f16))
      : "memory");
}

}  // namespace nybble::impl::cuda::ptx
