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

// An asm statement must spell out each register, and then number it. Every 16 columns take eight.
// clang-format off
#define NYBBLE_16(eight, comma) eight(0, 1, 2, 3, 4, 5, 6, 7)
#define NYBBLE_32(eight, comma) NYBBLE_16(eight, comma) comma() eight(8, 9, 10, 11, 12, 13, 14, 15)
#define NYBBLE_48(eight, comma) NYBBLE_32(eight, comma) comma() eight(16, 17, 18, 19, 20, 21, 22, 23)
#define NYBBLE_64(eight, comma) NYBBLE_48(eight, comma) comma() eight(24, 25, 26, 27, 28, 29, 30, 31)
#define NYBBLE_80(eight, comma) NYBBLE_64(eight, comma) comma() eight(32, 33, 34, 35, 36, 37, 38, 39)
#define NYBBLE_96(eight, comma) NYBBLE_80(eight, comma) comma() eight(40, 41, 42, 43, 44, 45, 46, 47)
#define NYBBLE_112(eight, comma) NYBBLE_96(eight, comma) comma() eight(48, 49, 50, 51, 52, 53, 54, 55)
#define NYBBLE_128(eight, comma) NYBBLE_112(eight, comma) comma() eight(56, 57, 58, 59, 60, 61, 62, 63)
#define NYBBLE_144(eight, comma) NYBBLE_128(eight, comma) comma() eight(64, 65, 66, 67, 68, 69, 70, 71)
#define NYBBLE_160(eight, comma) NYBBLE_144(eight, comma) comma() eight(72, 73, 74, 75, 76, 77, 78, 79)
#define NYBBLE_176(eight, comma) NYBBLE_160(eight, comma) comma() eight(80, 81, 82, 83, 84, 85, 86, 87)
#define NYBBLE_192(eight, comma) NYBBLE_176(eight, comma) comma() eight(88, 89, 90, 91, 92, 93, 94, 95)
#define NYBBLE_208(eight, comma) NYBBLE_192(eight, comma) comma() eight(96, 97, 98, 99, 100, 101, 102, 103)
#define NYBBLE_224(eight, comma) NYBBLE_208(eight, comma) comma() eight(104, 105, 106, 107, 108, 109, 110, 111)
#define NYBBLE_240(eight, comma) NYBBLE_224(eight, comma) comma() eight(112, 113, 114, 115, 116, 117, 118, 119)
#define NYBBLE_256(eight, comma) NYBBLE_240(eight, comma) comma() eight(120, 121, 122, 123, 124, 125, 126, 127)

#define NYBBLE_NUMBERS(a, b, c, d, e, f, g, h) "%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define NYBBLE_QUOTED_COMMA() ","
#define NYBBLE_QUAD(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define NYBBLE_SUMS(first, ...) NYBBLE_QUAD((first) / 4), NYBBLE_QUAD((first) / 4 + 1)
#define NYBBLE_COMMA() ,

#define NYBBLE_WGMMA_OF_TYPE(depth_and_types, columns, inputs, flag, signs)                             \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                                        \
               "  wgmma.mma_async.sync.aligned.m64n" #columns depth_and_types                           \
               " {" NYBBLE_##columns(NYBBLE_NUMBERS, NYBBLE_QUOTED_COMMA) "}, " inputs ", add, " signs "; }" \
               : NYBBLE_##columns(NYBBLE_SUMS, NYBBLE_COMMA)                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(add)))

#define NYBBLE_WGMMA(columns, inputs, flag)                                      \
  if constexpr (Columns == (columns) && Type == Inputs::f16)                     \
    NYBBLE_WGMMA_OF_TYPE("k16.f32.f16.f16", columns, inputs, flag, "1, 1, 0");   \
  if constexpr (Columns == (columns) && Type == Inputs::bf16)                    \
    NYBBLE_WGMMA_OF_TYPE("k16.f32.bf16.bf16", columns, inputs, flag, "1, 1, 0"); \
  if constexpr (Columns == (columns) && Type == Inputs::e4m3)                    \
    NYBBLE_WGMMA_OF_TYPE("k32.f32.e4m3.e4m3", columns, inputs, flag, "1, 1")
// clang-format on

enum class Inputs { f16, bf16, e4m3 };

// sums (64 x Columns) = a (64 x 32 bytes) * b (32 bytes x Columns), plus the sums so far with `add`.
template <Inputs Type, int Columns, int Tiles>
__device__ void wgmma(float (&sums)[Tiles][4], const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(Columns % 16 == 0 && Columns <= 8 * Tiles && Columns <= 256);
  NYBBLE_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13");
  NYBBLE_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21");
  NYBBLE_WGMMA(48, "{%24,%25,%26,%27}, %28", "%29");
  NYBBLE_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37");
  NYBBLE_WGMMA(80, "{%40,%41,%42,%43}, %44", "%45");
  NYBBLE_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53");
  NYBBLE_WGMMA(112, "{%56,%57,%58,%59}, %60", "%61");
  NYBBLE_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69");
  NYBBLE_WGMMA(144, "{%72,%73,%74,%75}, %76", "%77");
  NYBBLE_WGMMA(160, "{%80,%81,%82,%83}, %84", "%85");
  NYBBLE_WGMMA(176, "{%88,%89,%90,%91}, %92", "%93");
  NYBBLE_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101");
  NYBBLE_WGMMA(208, "{%104,%105,%106,%107}, %108", "%109");
  NYBBLE_WGMMA(224, "{%112,%113,%114,%115}, %116", "%117");
  NYBBLE_WGMMA(240, "{%120,%121,%122,%123}, %124", "%125");
  NYBBLE_WGMMA(256, "{%128,%129,%130,%131}, %132", "%133");
}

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
