// Arm's NEON, with or without its dot products.
#pragma once

#include <arm_neon.h>

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <bool Dot>
struct Neon : Vectors<4> {
  static constexpr int vectors = 4;
  static constexpr int x_rows = 4;
  static constexpr bool has_integers = true;
  static constexpr int byte_bias = 0;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Floats from_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
  static void to_f16(Floats values, uint16_t* to) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }
  static Ints from_bytes(const uint8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_vector<uint32_t>(from)))));
  }
  static Floats look_up(Ints codes, const float* table) {
    const Ints bytes = (codes & 15) * 0x04040404 + 0x03020100;
    return Floats(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), uint8x16_t(bytes)));
  }
  static Ints look_up(Ints codes, Ints table) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes))); }

  template <bool Wide>
  static Ints begin(int32_t start) {
    return broadcast<Ints>(start);
  }
  template <bool Wide>
  static Ints dot(Ints sums, Ints levels, Ints x) {
    const auto a = int8x16_t(levels);
    const auto b = int8x16_t(x);
    if constexpr (Dot) {
      return vdotq_s32(sums, a, b);
    } else {
      return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    }
  }
  template <bool Wide>
  static Ints end(Ints sums, int32_t /*start*/) {
    return sums;
  }
};

}  // namespace nybble::impl::cpu
