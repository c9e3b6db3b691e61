#include "cuda/layout/wide_words.hpp"

#include <cstring>

#include "core/transpose.hpp"
#include "core/wide_codes.hpp"
#include "cuda/layout/layout.hpp"

namespace nybble::impl::cuda {
namespace {

// A vector is the same word of a quad's four lanes. As bytes, that is eight columns of two rows, alternately.
using QuadWord = Lanes<uint32_t>::Vector;
constexpr int tile_words = 2 * chunk_steps;
using TwoRows = std::array<Lanes<uint8_t>, tile_words>;

std::span<uint8_t> row_of(TwoRows& rows, int which) {
  return {reinterpret_cast<uint8_t*>(rows.data()) + which * chunk_columns, chunk_columns};
}

// Calls visit(stored word of the quad, lane of the quad, index in the chunk).
template <int Bits, class Visit>
void for_each_word(int row, const Visit& visit) {
  for (int word = 0; word < 2 * Bits; ++word) {
    for (int lane = 0; lane < 4; ++lane) {
      visit(word, lane, Layout::wide_word_index(Bits, row / tile_rows, word, row % tile_rows * 2 + lane));
    }
  }
}

}  // namespace

void write_wide_words(const QuantizedMatrix& stored, int strip, int chunk, uint8_t* out) {
  with_wide_bits(stored.format.code_bits, [&](auto bits) {
    using Run = WideRun<bits>;
    for (int row = 0; row < strip_rows; row += 2) {
      TwoRows rows{};
      for (int i = 0; i < 2 && strip * strip_rows + row + i < stored.format.n; ++i) {
        stored.read_codes(strip * strip_rows + row + i, int64_t{chunk} * chunk_columns, row_of(rows, i));
      }
      transpose<2>(rows);
      QuadWord bytes[tile_words];
      QuadWord words[2 * bits];
      std::memcpy(bytes, rows.data(), sizeof bytes);
      for (int run = 0; run < tile_words / Run::words; ++run) {
        Run::compress(bytes + run * Run::words, words + run * Run::stored_words);
      }
      for_each_word<bits>(row,
                          [&](int word, int lane, int at) { store_unaligned<uint32_t>(out, at, words[word][lane]); });
    }
  });
}

void read_wide_words(const uint8_t* in, int strip, int chunk, QuantizedMatrix& stored) {
  with_wide_bits(stored.format.code_bits, [&](auto bits) {
    using Run = WideRun<bits>;
    for (int row = 0; row < strip_rows; row += 2) {
      QuadWord words[2 * bits] = {};
      QuadWord bytes[tile_words] = {};
      for_each_word<bits>(row,
                          [&](int word, int lane, int at) { words[word][lane] = load_unaligned<uint32_t>(in, at); });
      for (int run = 0; run < tile_words / Run::words; ++run) {
        Run::expand(words + run * Run::stored_words, bytes + run * Run::words);
      }
      TwoRows rows;
      std::memcpy(rows.data(), bytes, sizeof bytes);
      transpose<chunk_columns>(rows);
      for (int i = 0; i < 2 && strip * strip_rows + row + i < stored.format.n; ++i) {
        stored.write_codes(strip * strip_rows + row + i, int64_t{chunk} * chunk_columns, row_of(rows, i));
      }
    }
  });
}

}  // namespace nybble::impl::cuda
