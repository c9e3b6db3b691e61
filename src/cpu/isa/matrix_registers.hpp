// AMX's eight registers, which Intel calls tiles. GCC 12's intrinsics do not tell it which memory they read, so these
// are in assembly.
#pragma once

#include "cpu/job.hpp"

namespace nybble::impl::cpu {

struct alignas(64) MatrixShapes {
  void set(int index, int row_count, int bytes) {
    rows[index] = static_cast<uint8_t>(row_count);
    row_bytes[index] = static_cast<uint16_t>(bytes);
  }

  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Puts back the shapes that it found: ggml, for one, sets its own only once in each thread.
class MatrixRegisters {
 public:
  explicit MatrixRegisters(const MatrixShapes& shapes) {
    asm volatile("sttilecfg %0" : "=m"(found_));
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  MatrixRegisters(const MatrixRegisters&) = delete;
  MatrixRegisters& operator=(const MatrixRegisters&) = delete;
  ~MatrixRegisters() { asm volatile("ldtilecfg %0" : : "m"(found_)); }

  template <int To>
  [[gnu::always_inline]] static void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  }
  template <int From>
  [[gnu::always_inline]] static void store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(From) : "memory");
  }
  template <int Sums>
  [[gnu::always_inline]] static void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Sums));
  }
  // Of signed bytes. Each 32 bits of `Right` are four of its rows.
  template <int Sums, int Left, int Right>
  [[gnu::always_inline]] static void add_product() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
  }

 private:
  MatrixShapes found_;
};

}  // namespace nybble::impl::cpu
