// The CPU's one main loop.
//
//   for each tile                         read from memory once for a batch of tokens, whose blocks stay in L2
//     for each stretch of K               its codes and scales stay in L1
//       for each few tokens               a pass: as many as the registers hold
//         for each block                  products.hpp
//
// An output is summed by one thread, in an order that depends on nothing but K. So its bits do not depend on M, on the
// other rows or on the threads.
#pragma once

#include "cpu/kernel/activations.hpp"
#include "cpu/kernel/epilogue.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/scales.hpp"

namespace nybble::impl::cpu {

// Asks for the next stretch a few lines at a time, so that the memory works all through this one.
class Prefetcher {
 public:
  [[gnu::always_inline]] Prefetcher(const void* stretch, int distance, int bytes)
      : next_(reinterpret_cast<uintptr_t>(stretch) + distance), end_(next_ + bytes) {}

  [[gnu::always_inline]] bool is_done() const { return next_ >= end_; }
  [[gnu::always_inline]] void ask_for(int lines) {
    for (; lines > 0; --lines, next_ += cache_line) prefetch(next_);
  }

 private:
  uintptr_t next_;
  uintptr_t end_;
};

template <class Isa, class Products, bool HasCentres>
class TileLoop {
 public:
  TileLoop(const Job& job, Range tokens) : job_(job), tokens_(tokens), products_(job) {
    const int64_t passes = ceil_div<int64_t>(tokens.size(), Products::max_tokens) * (tile_rows / pass_rows);
    const int lines = job.layout.block_bytes() / cache_line;
    scale_lines_ = lines / 4;
    pass_lines_ = static_cast<int>(ceil_div<int64_t>(lines - scale_lines_, passes));
  }

  void multiply(Range tiles) {
    for (int64_t tile = tiles.first; tile < tiles.end; ++tile) multiply_tile(tile);
  }

 private:
  using Floats = typename Isa::Floats;
  using Block = typename Products::Block;
  static constexpr int stretch_blocks = 16;
  static constexpr int pass_rows = Isa::vectors * Isa::lanes;

  void multiply_tile(int64_t tile) {
    const Layout& layout = job_.layout;
    ScaleReader<Isa, HasCentres> reader(job_, tile);
    std::memset(totals_, 0, tokens_.size() * sizeof totals_[0]);
    for (first_block_ = 0; first_block_ < layout.blocks; first_block_ += stretch_blocks) {
      blocks_ = static_cast<int>(std::min<int64_t>(stretch_blocks, layout.blocks - first_block_));
      codes_ = job_.blob + layout.codes_offset(tile) + first_block_ * layout.block_bytes();
      Prefetcher prefetcher{codes_, stretch_blocks * layout.block_bytes(), blocks_ * layout.block_bytes()};
      for (int block = 0; block < blocks_; ++block) {
        prefetcher.ask_for(scale_lines_);
        reader.read_next(scales_[block], scales_[(block + stretch_blocks - 1) % stretch_blocks]);
      }
      prefetcher_ = prefetcher;
      multiply_tokens<Products::max_tokens>(0);
    }
    for (int64_t t = 0; t < tokens_.size(); ++t)
      write_outputs<Isa>(job_.epilogue, tokens_.first + t, tile * tile_rows, totals_[t]);
  }

  template <int Tokens>
  void multiply_tokens(int token) {
    for (; token + Tokens <= tokens_.size(); token += Tokens) {
      for (int row = 0; row < tile_rows; row += pass_rows) pass<Tokens>(token, row);
    }
    if constexpr (Tokens > 1) multiply_tokens<Tokens / 2>(token);
  }

  // Each stretch is summed apart, which keeps the rounding error of a long row small.
  template <int Tokens>
  [[gnu::noinline]] void pass(int token, int row) {
    const int words = job_.layout.block_words();
    const int block_bytes = job_.layout.block_bytes();
    const Block* x[Tokens];
    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      x[t] =
          reinterpret_cast<const Block*>(job_.blocks) + (tokens_.first + token + t) * job_.layout.blocks + first_block_;
    }
    Prefetcher prefetcher = prefetcher_;
    const int lines = prefetcher.is_done() ? 0 : pass_lines_;

    Floats sums[Tokens][Isa::vectors] = {};
    const std::byte* codes = codes_ + row * 4;
    for (const BlockScales *block = scales_, *end = scales_ + blocks_; block != end; ++block, codes += block_bytes) {
      prefetcher.ask_for(lines);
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
        ++x[t];
      }
    }
    prefetcher_ = prefetcher;

    NYBBLE_UNROLLED for (int t = 0; t < Tokens; ++t) {
      NYBBLE_UNROLLED for (int v = 0; v < Isa::vectors; ++v) {
        float* total = totals_[token + t] + row + v * Isa::lanes;
        store_vector(total, load_vector<Floats>(total) + sums[t][v]);
      }
    }
  }

  const Job& job_;
  Range tokens_;
  Products products_;
  int scale_lines_;  // to prefetch with each block, as its scales are read and in each pass
  int pass_lines_;

  // The stretch.
  int64_t first_block_ = 0;
  int blocks_ = 0;
  const std::byte* codes_ = nullptr;
  Prefetcher prefetcher_{nullptr, 0, 0};
  BlockScales scales_[stretch_blocks];

  alignas(64) float totals_[max_batch_tokens][tile_rows];
};

template <class Isa, bool IsTable, bool HasCentres>
void multiply_family(const Job& job, Range tokens, Range tiles) {
  if (job.activations == Activations::f32) {
    TileLoop<Isa, FloatProducts<Isa, IsTable>, HasCentres>(job, tokens).multiply(tiles);
  } else if constexpr (Isa::has_integers) {
    if (job.activations == Activations::int16) {
      TileLoop<Isa, IntegerProducts<Isa, 2, IsTable>, HasCentres>(job, tokens).multiply(tiles);
    } else {
      TileLoop<Isa, IntegerProducts<Isa, 1, IsTable>, HasCentres>(job, tokens).multiply(tiles);
    }
  }
}

template <class Isa>
void multiply_tiles(const Job& job, Range tokens, Range tiles) {
  if (job.format.family == Family::table) return multiply_family<Isa, true, false>(job, tokens, tiles);
  if (job.format.family == Family::offset || job.format.has_zeros)
    return multiply_family<Isa, false, true>(job, tokens, tiles);
  multiply_family<Isa, false, false>(job, tokens, tiles);
}

template <class Isa>
constexpr Kernel kernel_for(const char* name) {
  return {name, Isa::has_integers, Preparer<Isa>::prepare, multiply_tiles<Isa>, combine<Isa>};
}

}  // namespace nybble::impl::cpu
