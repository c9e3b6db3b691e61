// What the kernel asks of an instruction set, and conversions of short runs of numbers.
//
// An `Isa` derives from Vectors, whose types have the usual operators, and adds:
//
//   vectors, x_rows                 the products that fit its registers: vectors of outputs, by parts of tokens
//   multiply_add(a, b, c)
//   from_f16(from), to_f16(v, to)
//   from_bytes(from)                a signed byte to each lane
//   look_up(codes, floats)          a table's entry for the low nibble of each lane
//
// and, if it `has_integers`:
//
//   look_up(codes, bytes)           the same for each byte, which holds only a nibble
//   byte_bias                       what its products want added to levels that are signed bytes
//   begin<Wide>(start), dot<Wide>(sums, levels, x), end<Wide>(sums, start)
//                                   start plus up to eight products of four bytes in each lane; levels are nibbles
//                                   unless they are Wide
//
// These files include only job.hpp and each other: see isa/target.hpp.
#pragma once

#include "cpu/job.hpp"

// For loops over registers.
#define NYBBLE_UNROLLED _Pragma("GCC unroll 32")

namespace nybble::impl::cpu {

inline constexpr int cache_line = 64;

enum class Cache { l2 = 2, l1 = 3 };

// The address may lie past the blob, where a pointer could not.
template <Cache Into = Cache::l1>
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(Into));
}

template <int Lanes>
struct Vectors {
  static constexpr int lanes = Lanes;
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * Lanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * Lanes)));
};

template <class Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting 0 changes no number, so the compiler drops it.
template <class Vector, class Value>
[[gnu::always_inline]] inline Vector broadcast(Value value) {
  return value - Vector{};
}

// Those of the standard library are compiled for no instruction set, and so cannot take its vectors.
struct Add {
  [[gnu::always_inline]] auto operator()(auto a, auto b) const { return a + b; }
};
struct Max {
  [[gnu::always_inline]] auto operator()(auto a, auto b) const { return a > b ? a : b; }
};

// Combines the lanes, a half with a half. Given a loop, some compilers pass them through memory.
template <class Ints, class Combine>
[[gnu::always_inline]] inline int32_t reduce(Ints v, Combine combine) {
  if constexpr (sizeof v == 64) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                          __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                  combine);
  } else if constexpr (sizeof v == 32) {
    return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3), __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                  combine);
  } else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

template <class Isa, int Count>
[[gnu::always_inline]] inline void to_floats(DType dtype, const void* from, float* __restrict to) {
  if (dtype == DType::f32) {
    std::memcpy(to, from, Count * sizeof(float));
  } else if (dtype == DType::f16) {
    for (int i = 0; i < Count; i += Isa::lanes)
      store_vector(to + i, Isa::from_f16(static_cast<const uint16_t*>(from) + i));
  } else {
#pragma omp simd
    for (int i = 0; i < Count; ++i) to[i] = bf16_to_float(static_cast<const uint16_t*>(from)[i]);
  }
}

template <class Isa, int Count>
[[gnu::always_inline]] inline void from_floats(DType dtype, const float* __restrict from, void* to) {
  if (dtype == DType::f32) {
    std::memcpy(to, from, Count * sizeof(float));
  } else if (dtype == DType::f16) {
    for (int i = 0; i < Count; i += Isa::lanes) {
      Isa::to_f16(load_vector<typename Isa::Floats>(from + i), static_cast<uint16_t*>(to) + i);
    }
  } else {
    for (int i = 0; i < Count; ++i) static_cast<uint16_t*>(to)[i] = float_to_bf16(from[i]);
  }
}

}  // namespace nybble::impl::cpu
