// Any processor, in the compiler's own vectors. It multiplies only floats.
#include "cpu/kernel/vector_kernel.hpp"
#include "cpu/kernels.hpp"

namespace nybble::impl::cpu {
namespace {

struct Portable : Vectors<4> {
  static constexpr int vectors = 2;
  static constexpr int x_rows = 4;
  static constexpr bool has_integers = false;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static Floats from_f16(const uint16_t* from) {
    return Floats{f16_to_float(from[0]), f16_to_float(from[1]), f16_to_float(from[2]), f16_to_float(from[3])};
  }
  static void to_f16(Floats values, uint16_t* to) {
    for (int i = 0; i < lanes; ++i) to[i] = float_to_f16(values[i]);
  }
  static Ints from_bytes(const uint8_t* from) { return Ints{from[0], from[1], from[2], from[3]} << 24 >> 24; }
  static Floats look_up(Ints codes, const float* table) {
    return Floats{table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
  }
};

}  // namespace

constinit const Kernel portable_kernel = kernel_for<Portable>("portable");

}  // namespace nybble::impl::cpu
