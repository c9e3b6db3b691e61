// The two ways to multiply a block: some vectors of a tile's rows by a few tokens, before the weights' scales.
//
// A word is dequantized once for all the tokens, and a piece of x is broadcast once for all the vectors.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa, int Parts, Codes Kind>
class IntegerProducts {
 public:
  using Block = IntegerBlock<Parts>;
  using Floats = typename Isa::Floats;
  static constexpr Codes kind = Kind;
  static constexpr int max_tokens = Isa::x_rows / Parts;

  explicit IntegerProducts(const Job& job) {
    uint8_t levels[sizeof table_];
    for (size_t i = 0; i < sizeof levels; ++i) levels[i] = job.levels.bytes[i % 16] + Isa::byte_bias;
    table_ = load_vector<Ints>(levels);
  }

  template <int Tokens>
  [[gnu::always_inline]] void multiply(const std::byte* codes, int words, const Block* const (&x)[Tokens],
                                       Floats (&products)[Tokens][Isa::vectors]) const {
    constexpr int x_rows = Tokens * Parts;
    Ints sums[x_rows][Isa::vectors];
    NYBBLE_UNROLLED for (int i = 0; i < x_rows; ++i) {
      NYBBLE_UNROLLED for (Ints& sum : sums[i]) sum = Isa::template begin<is_wide>(x[i / Parts]->starts[i % Parts]);
    }

    int word = 0;
    do {
      NYBBLE_UNROLLED for (int odd = 0; odd < 2; ++odd) {
        Ints levels[Isa::vectors];
        NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) levels[v] =
            load_levels(codes + v * sizeof(Ints), word, odd);
        NYBBLE_UNROLLED for (int i = 0; i < x_rows; ++i) {
          const auto four = broadcast<Ints>(load_vector<int32_t>(x[i / Parts]->words[word][i % Parts] + 4 * odd));
          NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) sums[i][v] =
              Isa::template dot<is_wide>(sums[i][v], levels[v], four);
        }
      }
    } while (++word < words);

    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
        Ints ends[Parts];
        NYBBLE_UNROLLED for (int part = 0; part < Parts; ++part) {
          ends[part] = Isa::template end<is_wide>(sums[t * Parts + part][v], x[t]->starts[part]);
        }
        if constexpr (Parts == 1) {
          products[t][v] =
              Isa::multiply_add(Floats(ends[0]), broadcast<Floats>(x[t]->scale), broadcast<Floats>(x[t]->minus_base));
        } else {
          products[t][v] = x[t]->scale * Isa::multiply_add(__builtin_convertvector(ends[0], Floats),
                                                           broadcast<Floats>(float{Block::radix}),
                                                           __builtin_convertvector(ends[1], Floats));
        }
      }
    }
  }

 private:
  using Ints = typename Isa::Ints;
  static constexpr bool is_wide = Kind != Codes::nibbles;

  // Of the even or the odd ones among eight columns.
  [[gnu::always_inline]] Ints load_levels(const std::byte* codes, int word, int odd) const {
    if constexpr (Kind == Codes::bytes) {
      constexpr auto to_bias = static_cast<int32_t>((128U - Isa::byte_bias) * 0x01010101U);
      return load_vector<Ints>(codes + (2 * word + odd) * tile_word_bytes) ^ to_bias;
    }
    const Ints nibbles = load_vector<Ints>(codes + word * tile_word_bytes) >> 4 * odd & 0x0f0f0f0f;
    return Kind == Codes::table ? Isa::look_up(nibbles, table_) : nibbles;
  }

  Ints table_;
};

template <class Isa, Codes Kind>
class FloatProducts {
 public:
  using Block = FloatBlock;
  using Floats = typename Isa::Floats;
  static constexpr Codes kind = Kind;
  static constexpr int max_tokens = Isa::x_rows;

  explicit FloatProducts(const Job& job) : table_(job.levels.floats) {}

  template <int Tokens>
  [[gnu::always_inline]] void multiply(const std::byte* codes, int words, const Block* const (&x)[Tokens],
                                       Floats (&products)[Tokens][Isa::vectors]) const {
    NYBBLE_UNROLLED for (int i = 0; i < Tokens * Isa::vectors; ++i) products[i / Isa::vectors][i % Isa::vectors] =
        Floats{};
    int word = 0;
    do {
      Ints bits[parts][Isa::vectors];
      NYBBLE_UNROLLED for (int i = 0; i < parts * Isa::vectors; ++i) {
        const int part = i / Isa::vectors;
        const int v = i % Isa::vectors;
        bits[part][v] = load_vector<Ints>(codes + (parts * word + part) * tile_word_bytes + v * sizeof(Ints));
      }
#pragma GCC unroll 1
      for (int pair = 0; pair < word_columns; pair += 2) {
        NYBBLE_UNROLLED for (int odd = 0; odd < 2; ++odd) {
          Floats levels[Isa::vectors];
          NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
            levels[v] = lowest_level(bits[odd % parts][v]);
            bits[odd % parts][v] >>= 4 * parts;
          }
          NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
            const auto value = broadcast<Floats>(x[t]->values[word * word_columns + pair + odd]);
            NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) products[t][v] =
                Isa::multiply_add(levels[v], value, products[t][v]);
          }
        }
      }
    } while (++word < words);
  }

 private:
  using Ints = typename Isa::Ints;

  using Words = typename Isa::Words;
  static constexpr int parts = Kind == Codes::bytes || Kind == Codes::float8 ? 2 : 1;  // words for eight columns

  [[gnu::always_inline]] Floats lowest_level(Ints codes) const {
    if constexpr (Kind == Codes::float8) {
      // Shifted bits alone would be subnormal floats, which are slow. So all get a leading one, and the smallest lose
      // it.
      const auto magnitude = Floats((Words(codes) << 20 & 0x07f00000) | 0x38000000);
      const Floats without_one = Isa::multiply_add(magnitude, broadcast<Floats>(2.0F), broadcast<Floats>(-0x1p-14F));
      return Floats(Words(without_one < magnitude ? without_one : magnitude) | (Words(codes) << 24 & 0x80000000));
    } else if constexpr (Kind == Codes::bytes) {
      return Isa::multiply_add(__builtin_convertvector(codes & 0xff, Floats), broadcast<Floats>(0x1p-4F),
                               broadcast<Floats>(-8.0F));
    } else if constexpr (Kind == Codes::table || Isa::lanes == 16) {
      // Where one vector holds a table, that is also the fastest way to convert a nibble.
      return Isa::look_up(codes, table_.data());
    } else {
      return __builtin_convertvector(codes & 15, Floats) - 8;
    }
  }

  Table table_;
};

}  // namespace nybble::impl::cpu
