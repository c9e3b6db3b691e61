#include "cpu/dequantize.hpp"

#include <algorithm>

#include "core/column_map.hpp"
#include "cpu/layout.hpp"

namespace nybble::impl::cpu {

void dequantize(const PackedMatrix& w, const View& weights, const Threads& threads) {
  const Format& format = w.descriptor.stored;
  const Layout layout(format);
  const int32_t* column_map = w.column_map();
  threads.for_each(format.n, format.k, [&](int64_t index) {
    const Row row(w.blob, format, layout, index);
    std::byte* out = weights.row(index);
    for (int64_t group = 0, column = 0; group < format.groups; ++group) {
      const Affine affine = row.affine(group);
      const int zero = row.zero(group);
      for (const int64_t end = std::min(format.k, column + format.group_width()); column < end; ++column) {
        const auto code = static_cast<int>(row.word(column / word_columns) >> column % word_columns * 4 & 15);
        const int64_t input = column_map != nullptr ? column_map[column] : column;
        if (input != no_input)
          store(weights.dtype, out, input, affine.scale * format.level(code, zero) + affine.offset);
      }
    }
  });
}

}  // namespace nybble::impl::cpu
