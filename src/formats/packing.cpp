#include "formats/packing.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

namespace nybble::impl::formats {

void Layer::set_shape(const Shape& sizes) {
  if (sizes.size() != 2 && sizes.size() != 3) {
    fail(NYBBLE_UNSUPPORTED, "it is [{}], neither a matrix nor a stack of them", fmt::join(sizes, ", "));
  }
  if (std::ranges::min(sizes) < 1 || std::ranges::max(sizes) > 1 << 30) {
    fail(NYBBLE_BAD_FILE, "it is {}; each side must be from 1 to 2^30", fmt::join(sizes, " x "));
  }
  shape = sizes;
}

Shape Layer::with_columns(int64_t columns) const {
  Shape sizes = shape;
  sizes.back() = columns;
  return sizes;
}

Format Layer::complete(Format kind, std::optional<int64_t> groups) {
  if (kind.group_size < k() && kind.group_size % kind.granule() != 0) {
    fail(NYBBLE_UNSUPPORTED, "it has groups of {}, which is neither a multiple of {} nor the whole row",
         kind.group_size, kind.granule());
  }
  kind.n = n();
  kind.k = k();
  kind.groups = groups.value_or(count_groups(kind.k, kind.group_size));
  if (kind.scale_span == whole_row) kind.scale_span = kind.groups;
  group_size = kind.group_size < kind.k ? kind.group_size : whole_row;
  return kind;
}

std::string meaning_of(const PerModule<std::string>& meanings, const Module& module,
                       std::initializer_list<std::string_view> accepted, Layer& layer) {
  const auto meaning = meanings.of(module.stem);
  if (!meaning) fail(NYBBLE_UNSUPPORTED, "the config gives it no 4-bit data type that fits its tensors");
  if (std::ranges::count(accepted, *meaning) != 0) return *meaning;
  layer.format = *meaning;
  fail(NYBBLE_UNSUPPORTED, "it is {}", *meaning);
}

Shape unpacked_shape(const Tensor& packed, int64_t codes_per_element) {
  if (packed.shape.empty()) fail(NYBBLE_BAD_FILE, "tensor '{}' is one number; it must have rows", packed.name);
  Shape shape = packed.shape;
  shape.back() *= codes_per_element;
  return shape;
}

void copy_rows(const uint8_t* from, int64_t from_row_bytes, int64_t rows, std::span<uint8_t> to,
               const Threads& threads) {
  const int64_t row_bytes = std::ssize(to) / rows;
  threads.for_each(rows, row_bytes,
                   [&](int64_t row) { std::memcpy(&to[row * row_bytes], from + row * from_row_bytes, row_bytes); });
}

void copy_swapping_nibbles(std::span<const uint8_t> from, uint8_t* to) {
  std::ranges::transform(from, to, [](uint8_t pair) { return static_cast<uint8_t>(pair << 4 | pair >> 4); });
}

void read_group_index(const Tensor& from, QuantizedMatrix& matrix, int64_t expert) {
  matrix.group_index.resize(matrix.format.k);
  std::memcpy(matrix.group_index.data(), from.shape.size() == 2 ? from.slab(expert, from.shape[0]) : from.data,
              std::span(matrix.group_index).size_bytes());
  if (matrix.format.groups > 1 && std::ranges::count(matrix.group_index, 0) == matrix.format.k) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is all zeros, but the scales have {} groups", from.name, matrix.format.groups);
  }
}

}  // namespace nybble::impl::formats
