// The two ways to multiply a block: some vectors of a tile's rows by a few tokens, before the weights' scales.
//
// A word is dequantized once for all the tokens, and a piece of x is broadcast once for all the vectors.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa, int Parts, bool IsTable>
class IntegerProducts {
 public:
  using Block = IntegerBlock<Parts>;
  using Floats = typename Isa::Floats;
  static constexpr int max_tokens = Isa::x_rows / Parts;

  explicit IntegerProducts(const Job& job) {
    uint8_t levels[sizeof table_];
    for (size_t i = 0; i < sizeof levels; ++i) levels[i] = job.levels.bytes[i % 16] + Isa::table_bias;
    table_ = load_vector<Ints>(levels);
  }

  template <int Tokens>
  [[gnu::always_inline]] void multiply(const std::byte* codes, int words, const Block* const (&x)[Tokens],
                                       Floats (&products)[Tokens][Isa::vectors]) const {
    constexpr int x_rows = Tokens * Parts;
    Ints sums[x_rows][Isa::vectors];
    NYBBLE_UNROLLED for (int i = 0; i < x_rows; ++i) {
      NYBBLE_UNROLLED for (Ints& sum : sums[i]) sum = Isa::template begin<IsTable>(x[i / Parts]->starts[i % Parts]);
    }

    int word = 0;
    do {
      NYBBLE_UNROLLED for (int nibble = 0; nibble < 2; ++nibble) {
        Ints levels[Isa::vectors];
        NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
          levels[v] = load_vector<Ints>(codes + word * tile_word_bytes + v * sizeof(Ints)) >> 4 * nibble & 0x0f0f0f0f;
          if constexpr (IsTable) levels[v] = Isa::look_up(levels[v], table_);
        }
        NYBBLE_UNROLLED for (int i = 0; i < x_rows; ++i) {
          const auto four =
              broadcast<Ints>(load_vector<int32_t>(x[i / Parts]->parts[i % Parts] + word * word_columns + 4 * nibble));
          NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) sums[i][v] =
              Isa::template dot<IsTable>(sums[i][v], levels[v], four);
        }
      }
    } while (++word < words);

    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
        Floats whole = to_float(sums[t * Parts][v], x[t]->starts[0]);
        if constexpr (Parts == 2) {
          whole = Isa::multiply_add(whole, broadcast<Floats>(float{Block::radix}),
                                    to_float(sums[t * Parts + 1][v], x[t]->starts[1]));
        }
        products[t][v] = whole * x[t]->scale;
      }
    }
  }

 private:
  using Ints = typename Isa::Ints;

  [[gnu::always_inline]] static Floats to_float(Ints sums, int32_t start) {
    return __builtin_convertvector(Isa::template end<IsTable>(sums, start), Floats);
  }

  Ints table_;
};

template <class Isa, bool IsTable>
class FloatProducts {
 public:
  using Block = FloatBlock;
  using Floats = typename Isa::Floats;
  static constexpr int max_tokens = Isa::x_rows;

  explicit FloatProducts(const Job& job) : table_(job.levels.floats) {}

  template <int Tokens>
  [[gnu::always_inline]] void multiply(const std::byte* codes, int words, const Block* const (&x)[Tokens],
                                       Floats (&products)[Tokens][Isa::vectors]) const {
    NYBBLE_UNROLLED for (int i = 0; i < Tokens * Isa::vectors; ++i) products[i / Isa::vectors][i % Isa::vectors] =
        Floats{};
    int word = 0;
    do {
      Ints nibbles[Isa::vectors];
      NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) nibbles[v] =
          load_vector<Ints>(codes + word * tile_word_bytes + v * sizeof(Ints));
#pragma GCC unroll 2
      for (int column = 0; column < word_columns; ++column) {
        Floats levels[Isa::vectors];
        NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
          levels[v] =
              looks_up ? Isa::look_up(nibbles[v], table_.data()) : __builtin_convertvector(nibbles[v] & 15, Floats) - 8;
          nibbles[v] >>= 4;
        }
        NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
          const auto value = broadcast<Floats>(x[t]->values[word * word_columns + column]);
          NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) products[t][v] =
              Isa::multiply_add(levels[v], value, products[t][v]);
        }
      }
    } while (++word < words);
  }

 private:
  using Ints = typename Isa::Ints;

  // Where one vector holds a table, that is also the fastest way to convert a code.
  static constexpr bool looks_up = IsTable || Isa::lanes == 16;

  Table table_;
};

}  // namespace nybble::impl::cpu
