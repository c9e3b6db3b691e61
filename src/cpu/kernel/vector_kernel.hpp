// A kernel whose passes multiply in vector registers, for any instruction set.
#pragma once

#include "cpu/kernel/activations.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/tile_loop.hpp"

namespace nybble::impl::cpu {

template <class Isa, class Products, bool HasCentres>
class VectorPasses {
 public:
  static constexpr bool takes_bytes = Products::kind == Codes::bytes;

  static void multiply(const Job& job, Range tokens, Range tiles) {
    multiply_tiles<Isa, HasCentres, VectorPasses>(job, tokens, tiles);
  }

  VectorPasses(const Job& job, Range tokens) : job_(job), tokens_(tokens), products_(job) {}

  int count() const {
    return ceil_div(static_cast<int>(tokens_.size()), Products::max_tokens) * (tile_rows / pass_rows);
  }

  template <int Tokens = Products::max_tokens>
  void add(KSlice& slice, Totals& totals, int token = 0) const {
    for (; token + Tokens <= tokens_.size(); token += Tokens) {
      for (int row = 0; row < tile_rows; row += pass_rows) pass<Tokens>(slice, token, row, totals);
    }
    if constexpr (Tokens > 1) add<Tokens / 2>(slice, totals, token);
  }

 private:
  using Floats = typename Isa::Floats;
  using Block = typename Products::Block;
  static constexpr int pass_rows = Isa::vectors * Isa::lanes;

  [[gnu::always_inline]] static const Block* after(const void* from, int64_t bytes) {
    return reinterpret_cast<const Block*>(static_cast<const std::byte*>(from) + bytes);
  }

  template <int Tokens>
  [[gnu::noinline]] void pass(KSlice& slice, int token, int row, Totals& totals) const {
    const int words = job_.layout.block_words();
    const int block_bytes = slice.block_bytes;
    const int64_t x_bytes = job_.x_block_bytes();
    const Block* x[Tokens];
    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      x[t] = after(job_.blocks, ((tokens_.first + token + t) * job_.layout.blocks + slice.first_block) * x_bytes);
    }
    Prefetcher prefetcher = slice.prefetcher;
    const int pairs = prefetcher.is_done() ? 0 : slice.pass_pairs;

    Floats sums[Tokens][Isa::vectors] = {};
    const std::byte* codes = slice.codes + row * 4;
    for (const BlockScales *block = slice.scales, *end = block + slice.blocks; block != end;
         ++block, codes += block_bytes) {
      prefetcher.ask_for(pairs);
      Floats products[Tokens][Isa::vectors];
      products_.multiply(codes, words, x, products);
      NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
        NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
          const int at = row + v * Isa::lanes;
          sums[t][v] = Isa::multiply_add(products[t][v], load_vector<Floats>(block->scales + at), sums[t][v]);
          if constexpr (HasCentres) {
            sums[t][v] =
                Isa::multiply_add(broadcast<Floats>(x[t]->sum), load_vector<Floats>(block->centres + at), sums[t][v]);
          }
        }
        x[t] = after(x[t], x_bytes);
      }
    }
    slice.prefetcher = prefetcher;

    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
        float* total = totals[token + t] + row + v * Isa::lanes;
        store_vector(total, load_vector<Floats>(total) + sums[t][v]);
      }
    }
  }

  const Job& job_;
  Range tokens_;
  Products products_;
};

template <class Isa, Codes Kind, bool HasCentres>
void multiply_codes(const Job& job, Range tokens, Range tiles) {
  if (job.activations == Activations::f32) {
    VectorPasses<Isa, FloatProducts<Isa, Kind>, HasCentres>::multiply(job, tokens, tiles);
  } else if constexpr (Isa::has_integers && Kind != Codes::float8) {
    if (job.activations == Activations::int16) {
      VectorPasses<Isa, IntegerProducts<Isa, 2, Kind>, HasCentres>::multiply(job, tokens, tiles);
    } else {
      VectorPasses<Isa, IntegerProducts<Isa, 1, Kind>, HasCentres>::multiply(job, tokens, tiles);
    }
  }
}

template <class Isa>
void multiply_in_vectors(const Job& job, Range tokens, Range tiles) {
  using enum Codes;
  const Codes codes = job.levels.codes;
  if (codes == table) return multiply_codes<Isa, table, false>(job, tokens, tiles);
  if (codes == float8) return multiply_codes<Isa, float8, false>(job, tokens, tiles);
  if (codes == bytes && job.has_centres()) return multiply_codes<Isa, bytes, true>(job, tokens, tiles);
  if (codes == bytes) return multiply_codes<Isa, bytes, false>(job, tokens, tiles);
  if (job.has_centres()) return multiply_codes<Isa, nibbles, true>(job, tokens, tiles);
  multiply_codes<Isa, nibbles, false>(job, tokens, tiles);
}

template <class Isa>
constexpr Kernel kernel_for(const char* name) {
  return {name, Isa::has_integers, prepare_blocks<Isa>, multiply_in_vectors<Isa>, combine<Isa>};
}

}  // namespace nybble::impl::cpu
