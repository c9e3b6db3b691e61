// Hopper's asynchronous tensor-core product, with one operand in registers. All of it needs sm_90a.
#pragma once

#include <type_traits>

#include "cuda/ptx/shared_memory.cuh"
#include "cuda/ptx/sm90.cuh"

namespace nybble::impl::cuda::ptx {

// Keeps the compiler from moving work on these registers across the instructions around it, which it cannot know to
// be asynchronous.
__device__ inline void hold_in_registers(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void hold_in_registers(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <class Element, int Count>
__device__ void hold_in_registers(Element (&values)[Count]) {
#pragma unroll
  for (Element& value : values) hold_in_registers(value);
}

// sm_90: makes this thread's stores to shared memory visible to wgmma.
__device__ inline void publish_stores() { NYBBLE_SM90_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

// A commit group of wgmma stands between these two.
__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until no more than the latest `Running` commit groups are incomplete.
template <int Running>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

// Describes rows of 128 bytes with the 128-byte swizzle, eight of them every 1024 bytes.
__device__ inline uint64_t swizzled_operand(SharedAddress base, int offset) {
  constexpr uint64_t form = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  return form | ((base & 0x3ffff) / 16 + offset / 16);
}

// An asm statement must spell out each register.
#define NYBBLE_SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define NYBBLE_SUMS_4(i) NYBBLE_SUMS_1(i), NYBBLE_SUMS_1(i + 1), NYBBLE_SUMS_1(i + 2), NYBBLE_SUMS_1(i + 3)
#define NYBBLE_SUMS_8(i) NYBBLE_SUMS_4(i), NYBBLE_SUMS_4(i + 4)
#define NYBBLE_SUMS_16(i) NYBBLE_SUMS_8(i), NYBBLE_SUMS_8(i + 8)
#define NYBBLE_SUMS_24(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_8(i + 16)
#define NYBBLE_SUMS_32(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_16(i + 16)

#define NYBBLE_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NYBBLE_TO_30 NYBBLE_TEN() NYBBLE_TEN(1) NYBBLE_TEN(2)
#define NYBBLE_TO_60 NYBBLE_TO_30 NYBBLE_TEN(3) NYBBLE_TEN(4) NYBBLE_TEN(5)
#define NYBBLE_TO_120 NYBBLE_TO_60 NYBBLE_TEN(6) NYBBLE_TEN(7) NYBBLE_TEN(8) NYBBLE_TEN(9) NYBBLE_TEN(10) NYBBLE_TEN(11)

#define NYBBLE_WGMMA_OF_TYPE(type, x_tiles, columns, operands)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " " operands ", 1, 1, 0;" \
               : NYBBLE_SUMS_##x_tiles(0)                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Add ? 1 : 0))

// sums (64 x columns) = a (64 x 16) * b (16 x columns), plus the sums so far with Add.
#define NYBBLE_WGMMA(x_tiles, columns, operands)                                       \
  template <bool F16, bool Add>                                                        \
  __device__ void wgmma(float(&sums)[x_tiles][4], const uint32_t(&a)[4], uint64_t b) { \
    if constexpr (F16) {                                                               \
      NYBBLE_WGMMA_OF_TYPE("f16", x_tiles, columns, operands);                         \
    } else {                                                                           \
      NYBBLE_WGMMA_OF_TYPE("bf16", x_tiles, columns, operands);                        \
    }                                                                                  \
  }

NYBBLE_WGMMA(4, 32, "{" NYBBLE_TEN() "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, %21")
NYBBLE_WGMMA(8, 64, "{" NYBBLE_TO_30 "%30,%31}, {%32,%33,%34,%35}, %36, %37")
NYBBLE_WGMMA(16, 128, "{" NYBBLE_TO_60 "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69")
NYBBLE_WGMMA(24, 192,
             "{" NYBBLE_TO_60 NYBBLE_TEN(6) NYBBLE_TEN(7)
                 NYBBLE_TEN(8) "%90,%91,%92,%93,%94,%95}, {%96,%97,%98,%99}, %100, %101")
NYBBLE_WGMMA(32, 256, "{" NYBBLE_TO_120 "%120,%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132, %133")

// A warpgroup gives up registers, or takes those that others of its CTA gave up.
template <int Registers>
__device__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace nybble::impl::cuda::ptx
