#include "formats/dense.hpp"

#include <algorithm>

#include "formats/gguf_blocks.hpp"

namespace nybble::impl::formats {
namespace {

float times(uint16_t scale, int level) { return f16_to_float(scale) * static_cast<float>(level); }

template <class Block>
int five_bit_code(const Block& block, int i) {
  return block.codes[i] | (block.high_bits[i / 8] >> i % 8 & 1) << 4;
}

float weight(const BlockQ5_0& block, int i) { return times(block.scale, five_bit_code(block, i) - 16); }

float weight(const BlockQ5_1& block, int i) {
  return times(block.scale, five_bit_code(block, i)) + f16_to_float(block.offset);
}

float weight(const BlockQ5_K& block, int i) {
  const int group = i / 32;
  const int code = block.codes[i / 64][i % 64] | (block.high_bits[i % 32] >> group & 1) << 4;
  return times(block.scale, block.pairs.subscale(group)) * static_cast<float>(code) -
         times(block.offset, block.pairs.minimum(group));
}

float weight(const BlockQ6_K& block, int i) {
  const int code = block.codes[i / 128][i % 128] | (block.high_bits[i / 128][i % 32] >> i % 128 / 32 * 2 & 3) << 4;
  return times(block.scale, block.subscales[i / 16]) * static_cast<float>(code - 32);
}

float weight(const BlockQ8_0& block, int i) { return times(block.scale, block.codes[i]); }

template <class Block>
void read_blocks(const uint8_t* from, const View& row) {
  for (int64_t index = 0; index < row.columns / Block::weights; ++index) {
    const Block& block = reinterpret_cast<const Block*>(from)[index];
    for (int i = 0; i < Block::weights; ++i) store(row.dtype, row.data, index * Block::weights + i, weight(block, i));
  }
}

template <DType dtype>
void read_floats(const uint8_t* from, const View& row) {
  using Real = std::conditional_t<dtype == DType::f64, double, float>;
  for (int64_t i = 0; i < row.columns; ++i) store(row.dtype, row.data, i, load<Real>(dtype, from, i));
}

struct Type {
  std::string_view name;
  void (*read_row)(const uint8_t* from, const View& row);
};

constexpr auto types = std::to_array<Type>({{"F16", read_floats<DType::f16>},
                                            {"BF16", read_floats<DType::bf16>},
                                            {"F32", read_floats<DType::f32>},
                                            {"F64", read_floats<DType::f64>},
                                            {"Q5_0", read_blocks<BlockQ5_0>},
                                            {"Q5_1", read_blocks<BlockQ5_1>},
                                            {"Q5_K", read_blocks<BlockQ5_K>},
                                            {"Q6_K", read_blocks<BlockQ6_K>},
                                            {"Q8_0", read_blocks<BlockQ8_0>}});

const Type* type_of(const Tensor& tensor) { return std::ranges::find(types, tensor.type, &Type::name); }

}  // namespace

bool reads_as_numbers(const Tensor& tensor) { return type_of(tensor) != types.end(); }

void read_dense(const Tensor& tensor, const View& values, const Threads& threads) {
  if (!reads_as_numbers(tensor)) {
    fail(NYBBLE_UNSUPPORTED, "tensor '{}' is {}; only floats, Q5_0, Q5_1, Q5_K, Q6_K and Q8_0 are converted",
         tensor.name, tensor.type);
  }
  const int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < tensor.shape.size(); ++i) rows *= tensor.shape[i];
  require_shape("the values' view", values, rows, columns);
  require_writable("the values' view", values);
  if (values.empty()) return;
  const auto read_row = type_of(tensor)->read_row;
  threads.for_each(rows, columns, [&](int64_t row) { read_row(tensor.slab(row, rows), values.slice_rows(row, 1)); });
}

}  // namespace nybble::impl::formats
