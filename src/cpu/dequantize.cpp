#include "cpu/dequantize.hpp"

#include <algorithm>

#include "core/column_map.hpp"
#include "core/tiles.hpp"

namespace nybble::impl::cpu {
namespace {

// A group has only 16 different weights. Bits is an integer as wide as one.
template <class Bits>
void dequantize_row(const PackedMatrix& w, const tiles::Row& row, DType dtype, std::byte* out) {
  const Format& format = w.descriptor.stored;
  const int32_t* column_map = w.column_map();
  for (int64_t group = 0, column = 0; group < format.groups; ++group) {
    const Affine affine = row.affine(group);
    const int zero = row.zero(group);
    std::array<double, 16> weights;
    for (int code = 0; code < 16; ++code)
      store(dtype, weights.data(), code, affine.scale * format.level(code, zero) + affine.offset);
    for (const int64_t end = std::min(format.k, column + format.group_width()); column < end;) {
      uint32_t word = row.word(column / tiles::word_columns);
      for (const int64_t word_end = std::min(end, column + tiles::word_columns); column < word_end;
           ++column, word >>= 4) {
        const int64_t input = column_map != nullptr ? column_map[column] : column;
        if (input != no_input) store_unaligned(out, input, load_unaligned<Bits>(weights.data(), word & 15));
      }
    }
  }
}

void dequantize_wide_row(const PackedMatrix& w, const tiles::Layout& layout, const tiles::Row& row, DType dtype,
                         std::byte* out) {
  const Format& format = w.descriptor.stored;
  const int32_t* column_map = w.column_map();
  for (int64_t block = 0; block < layout.blocks; ++block) {
    const Affine affine = row.affine(block / layout.group_blocks);
    const int zero = row.zero(block / layout.group_blocks);
    const auto codes = row.wide_block(block);
    const int64_t first = block * layout.block_columns;
    for (int64_t i = 0; i < std::min<int64_t>(layout.block_columns, format.k - first); ++i) {
      const int64_t input = column_map != nullptr ? column_map[first + i] : first + i;
      const float level = format.level(codes[i] >> (8 - format.code_bits), zero);
      if (input != no_input) store(dtype, out, input, affine.scale * level + affine.offset);
    }
  }
}

}  // namespace

void dequantize(const PackedMatrix& w, const View& weights, const Threads& threads) {
  const Format& format = w.descriptor.stored;
  const tiles::Layout layout(format);
  const auto of_row = weights.dtype == DType::f32 ? &dequantize_row<uint32_t> : &dequantize_row<uint16_t>;
  threads.for_each(format.n, format.k, [&](int64_t row) {
    const tiles::Row from(w.blob.data(), format, layout, row);
    std::byte* to = weights.row(w.descriptor.gate.source_row(row, format.n));
    format.is_wide() ? dequantize_wide_row(w, layout, from, weights.dtype, to) : of_row(w, from, weights.dtype, to);
  });
}

}  // namespace nybble::impl::cpu
