// The CPU's one main loop.
//
//   for each tile                         read from memory once for a batch of tokens, whose blocks stay in L2
//     for each K slice                    its codes and scales stay in L1
//       for each few tokens               a pass: as many as the registers hold
//         for each block
//
// The passes are those of vector_kernel.hpp or isa/amx.cpp.
//
// An output is summed by one thread, in an order that depends on nothing but K. So its bits do not depend on M, on the
// other rows or on the threads.
#pragma once

#include "cpu/kernel/epilogue.hpp"
#include "cpu/kernel/scales.hpp"

namespace nybble::impl::cpu {

// Asks for the next slice a few pairs of lines at a time, so that the memory works all through this one.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(PrefetchOrder order, uintptr_t first, uintptr_t bytes)
      : next_(first), half_(order == PrefetchOrder::two_halves ? bytes / 2 : 0), end_(first + bytes - half_) {}

  [[gnu::always_inline]] bool is_done() const { return next_ >= end_; }
  [[gnu::always_inline]] void ask_for(int pairs) {
    if (half_ != 0) {
      for (; pairs > 0; --pairs, next_ += cache_line) {
        prefetch(next_);
        prefetch(next_ + half_);
      }
    } else {
      for (; pairs > 0; --pairs, next_ += 2 * cache_line) {
        prefetch<Cache::l2>(next_);
        prefetch<Cache::l2>(next_ + cache_line);
      }
    }
  }

 private:
  uintptr_t next_;
  uintptr_t half_;  // 0 if the lines go in order
  uintptr_t end_;
};

// Each is summed apart, which keeps the rounding error of a long row small.
struct KSlice {
  static constexpr int max_blocks = 16;

  BlockScales scales[max_blocks];
  int64_t first_block;
  int blocks;
  const std::byte* codes;  // nibbles or bytes
  int block_bytes;
  Prefetcher prefetcher;
  int pass_pairs;  // to prefetch with each block of a pass
};

// One block of five or six bits to bytes, which then serve all the tokens.
template <class Isa, int Bits>
[[gnu::always_inline]] inline void expand_block(const std::byte* codes, int columns, std::byte* bytes) {
  using Run = WideRun<Bits>;
  using Words = typename Isa::Words;
  for (; columns > 0; columns -= 4 * Run::words) {
    NYBBLE_UNROLLED for (size_t at = 0; at < tile_word_bytes; at += sizeof(Words)) {
      Words stored[Run::stored_words];
      Words expanded[Run::words];
      NYBBLE_UNROLLED for (int i = 0; i < Run::stored_words; ++i) {
        stored[i] = load_vector<Words>(codes + i * tile_word_bytes + at);
      }
      Run::expand(stored, expanded);
      NYBBLE_UNROLLED for (int i = 0; i < Run::words; ++i) {
        store_vector(bytes + i * tile_word_bytes + at, expanded[i] & Run::code_mask);
      }
    }
    codes += Run::stored_words * tile_word_bytes;
    bytes += Run::words * tile_word_bytes;
  }
}

using Totals = float[max_batch_tokens][tile_rows];

template <class Isa, bool HasCentres, class Passes>
void multiply_tiles(const Job& job, Range tokens, Range tiles) {
  const Layout& layout = job.layout;
  Passes passes(job, tokens);
  KSlice slice;
  alignas(64) Totals totals;
  alignas(64) std::byte expanded[Passes::takes_bytes ? KSlice::max_blocks * max_block_columns * tile_rows : 1];
  const bool expands = Passes::takes_bytes && (layout.code_bits == 5 || layout.code_bits == 6);
  slice.block_bytes = expands ? layout.block_columns * tile_rows : layout.block_bytes();
  // A quarter of the prefetching goes with the scales, or more with expanding. Of narrow blocks, every other then asks
  // for a pair.
  const int block_pairs = layout.block_bytes() / cache_line / 2;
  const int scale_pairs = expands ? 2 * block_pairs / 3 : block_pairs / 4;
  slice.pass_pairs = ceil_div(block_pairs - scale_pairs, passes.count());

  for (int64_t tile = tiles.first; tile < tiles.end; ++tile) {
    ScaleReader<Isa, HasCentres> reader(job, tile);
    std::memset(totals, 0, tokens.size() * sizeof totals[0]);
    for (int64_t first = 0; first < layout.blocks; first += KSlice::max_blocks) {
      const int blocks = static_cast<int>(std::min<int64_t>(KSlice::max_blocks, layout.blocks - first));
      slice.first_block = first;
      slice.blocks = blocks;
      const std::byte* codes = job.blob + layout.codes_offset(tile) + first * layout.block_bytes();
      slice.codes = expands ? expanded : codes;
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(codes) + KSlice::max_blocks * layout.block_bytes();
      Prefetcher prefetcher(job.prefetch_order, ahead, blocks * layout.block_bytes());
      for (int block = 0; block < blocks; ++block) {
        prefetcher.ask_for(std::max(scale_pairs, block % 2));
        reader.read_next(slice.scales[block], slice.scales[(block + KSlice::max_blocks - 1) % KSlice::max_blocks]);
        if (!expands) continue;
        const std::byte* from = codes + block * layout.block_bytes();
        std::byte* to = expanded + block * slice.block_bytes;
        layout.code_bits == 5 ? expand_block<Isa, 5>(from, layout.block_columns, to)
                              : expand_block<Isa, 6>(from, layout.block_columns, to);
      }
      slice.prefetcher = prefetcher;
      if (first + blocks == layout.blocks) prefetch_outputs(job.epilogue, tokens, tile * tile_rows);
      passes.add(slice, totals);
    }
    for (int64_t t = 0; t < tokens.size(); ++t) {
      for (float& total : totals[t]) total *= extra_unit(job.activations);
      write_outputs<Isa>(job.epilogue, tokens.first + t, tile * tile_rows, totals[t]);
    }
  }
}

}  // namespace nybble::impl::cpu
