#include "core/matrix.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/wide_codes.hpp"

namespace nybble::impl {
namespace {

void drop_unused_groups(QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  std::vector<bool> used(format.groups);
  for (int64_t input = 0; input < format.k; ++input) {
    const int32_t group = matrix.group_index[input];
    require(group >= 0 && group < format.groups, "the group index of input {} is {}; it must be from 0 to {}", input,
            group, format.groups - 1);
    used[group] = true;
  }

  std::vector<int32_t> kept;
  std::vector<int32_t> new_number(format.groups);
  for (int32_t group = 0; group < format.groups; ++group) {
    new_number[group] = static_cast<int32_t>(kept.size());
    if (used[group]) kept.push_back(group);
  }
  if (std::ssize(kept) == format.groups) return;

  QuantizedMatrix result(with_groups(format, kept));
  result.take_groups(0, format.n, matrix, kept);
  result.codes = std::move(matrix.codes);
  result.group_index = std::move(matrix.group_index);
  for (int32_t& group : result.group_index) group = new_number[group];
  matrix = std::move(result);
}

void drop_redundant_index(QuantizedMatrix& matrix) {
  std::vector<int32_t>& index = matrix.group_index;
  const int64_t width = std::ranges::count(index, 0);
  if (width % matrix.format.granule() != 0 && width != matrix.format.k) return;
  for (int64_t input = 0; input < matrix.format.k; ++input) {
    if (index[input] != input / width) return;
  }
  matrix.format.group_size = width;
  index.clear();
}

template <class Value>
void copy_column(const uint8_t* from, int64_t from_stride, int64_t rows, uint8_t* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    store_unaligned(to, row * to_stride, load_unaligned<Value>(from, row * from_stride));
  }
}

void clear_spare_bits(HostBytes& rows, int64_t codes, int bits) {
  const int64_t used = codes * bits % 8;
  const auto row_bytes = static_cast<size_t>(bytes_of_codes(codes, bits));
  for (size_t last = row_bytes - 1; used != 0 && last < rows.size(); last += row_bytes) rows[last] &= (1 << used) - 1;
}

// Kernels shift a float code's bits into a wider float, which would make a number of NaN.
void require_no_nan(const HostBytes& codes) {
  uint8_t largest = 0;
  for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7f);
  require(largest != 0x7f, "one of the float codes is NaN; they must all be numbers");
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const Format& format) : format(format) {
  validate(format);
  codes.resize(format.n * format.code_row_bytes());
  zeros.resize(format.n * format.zero_row_bytes());
  for (const Plane plane : all_planes) planes[plane].resize(format.n * format.shape_of(plane).row_bytes());
}

void QuantizedMatrix::normalize() {
  if (group_index.empty()) {
    const int64_t expected = count_groups(format.k, format.group_size);
    require(format.groups == expected, "there are {} groups, but {} inputs in groups of {} make {}", format.groups,
            format.k, format.group_width(), expected);
  } else {
    drop_unused_groups(*this);
    drop_redundant_index(*this);
  }
  if (format.groups == 1) format.group_size = whole_row;
  format.scale_span = std::min(format.scale_span, format.groups);
  require(!group_index.empty() || format.group_size % format.granule() == 0,
          "the group size is {}; with {} bits it must be a multiple of {} or span the whole row", format.group_size,
          format.code_bits, format.granule());
  clear_spare_bits(codes, format.k, format.code_bits);
  clear_spare_bits(zeros, format.groups, format.code_bits);
  if (format.family == Family::floats) require_no_nan(codes);
}

void QuantizedMatrix::read_codes(int64_t row, int64_t first, std::span<uint8_t> bytes) const {
  const std::span present = bytes.first(std::clamp<int64_t>(format.k - first, 0, std::ssize(bytes)));
  if (!present.empty()) unpack_codes(code_row(row) + first / 8 * format.code_bits, format.code_bits, present);
  const int flip = format.sign_flip();
  const int shift = 8 - format.code_bits;
  for (uint8_t& code : present) code = static_cast<uint8_t>((code ^ flip) << shift);
  std::ranges::fill(bytes.subspan(present.size()), 0);
}

void QuantizedMatrix::write_codes(int64_t row, int64_t first, std::span<uint8_t> bytes) {
  const std::span present = bytes.first(std::clamp<int64_t>(format.k - first, 0, std::ssize(bytes)));
  const int flip = format.sign_flip();
  const int shift = 8 - format.code_bits;
  for (uint8_t& code : present) code = static_cast<uint8_t>(code >> shift ^ flip);
  if (!present.empty()) pack_codes(present, format.code_bits, code_row(row) + first / 8 * format.code_bits);
}

void QuantizedMatrix::take_groups(int64_t first_row, int64_t rows, const QuantizedMatrix& from,
                                  std::span<const int32_t> groups) {
  for (const Plane plane : all_planes) {
    const PlaneShape to_shape = format.shape_of(plane);
    const PlaneShape from_shape = from.format.shape_of(plane);
    const int64_t size = to_shape.value_bytes;
    const auto copy = size == 1 ? &copy_column<uint8_t> : size == 2 ? &copy_column<uint16_t> : &copy_column<uint32_t>;
    for (int64_t i = 0; i < to_shape.values; ++i) {
      copy(from.plane_row(plane, first_row) + groups[i * to_shape.span] / from_shape.span * size, from_shape.values,
           rows, plane_row(plane, first_row) + i * size, to_shape.values);
    }
  }
  for (int64_t row = first_row; format.has_zeros && row < first_row + rows; ++row) {
    const uint8_t* from_zeros = from.zero_row(row);
    uint8_t* to_zeros = zero_row(row);
    const int bits = format.code_bits;
    for (int64_t i = 0; i < std::ssize(groups); ++i) set_code(to_zeros, i, bits, get_code(from_zeros, groups[i], bits));
  }
}

void dequantize(const QuantizedMatrix& matrix, const View& weights, const Threads& threads) {
  require_shape("the weights' view", weights, matrix.format.n, matrix.format.k);
  require_writable("the weights' view", weights);
  threads.for_each(matrix.format.n, matrix.format.k, [&](int64_t row) {
    std::byte* out = weights.row(row);
    matrix.for_each_weight(row, [&](int64_t input, Affine affine, float level) {
      store(weights.dtype, out, input, affine.scale * level + affine.offset);
    });
  });
}

}  // namespace nybble::impl
