// GGUF's quantized types. A row is a run of blocks, and reading it unpacks each block's fields into the matrix's
// arrays.
#include "formats/gguf_layers.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "core/transpose.hpp"
#include "core/wide_codes.hpp"
#include "formats/fp4.hpp"
#include "formats/gguf_blocks.hpp"
#include "formats/packing.hpp"

namespace nybble::impl::formats {
namespace {

// Appends to the arrays of one row.
class RowWriter {
 public:
  RowWriter(QuantizedMatrix& matrix, int64_t row) : codes_(matrix.code_row(row)) {
    for (const Plane plane : all_planes) planes_[plane] = matrix.plane_row(plane, row);
  }

  template <class Value>
  void add(Plane plane, Value value) {
    store_unaligned(std::exchange(planes_[plane], planes_[plane] + sizeof value), 0, value);
  }

  // Two neighbouring bytes hold a pair of codes from each half.
  template <size_t count>
  void add_codes(const SplitCodes<count>& split) {
    constexpr size_t step = std::min(count, vector_bytes);
    using Bytes8 [[gnu::vector_size(8)]] = uint8_t;
    for (size_t i = 0; i < count; i += step) {
      Lanes<uint16_t>::Vector pairs{};
      std::memcpy(&pairs, &split.bytes[i], step);
      const Bytes8 first = __builtin_convertvector((pairs & 0x0f) | (pairs >> 4 & 0xf0), Bytes8);
      const Bytes8 second = __builtin_convertvector((pairs >> 4 & 0x0f) | (pairs >> 8 & 0xf0), Bytes8);
      std::memcpy(codes_ + i / 2, &first, step / 2);
      std::memcpy(codes_ + (count + i) / 2, &second, step / 2);
    }
    codes_ += count;
  }

  template <size_t count>
  void add_codes(const Bytes<count>& codes, int bits) {
    pack_codes(codes, bits, std::exchange(codes_, codes_ + count * bits / 8));
  }

 private:
  uint8_t* codes_;
  std::array<uint8_t*, all_planes.size()> planes_;
};

void unpack_block(const BlockQ4_0& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add_codes(block.codes);
}

void unpack_block(const BlockQ4_1& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add(offset_plane, block.offset);
  row.add_codes(block.codes);
}

template <class Block>
void unpack_six_bit_pairs(const Block& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add(offset_plane, block.offset);
  for (int i = 0; i < 8; ++i) {
    row.add<int8_t>(subscale_plane, block.pairs.subscale(i));
    row.add<int8_t>(suboffset_plane, -block.pairs.minimum(i));
  }
}

void unpack_block(const BlockQ4_K& block, RowWriter& row) {
  unpack_six_bit_pairs(block, row);
  for (const auto& codes : block.codes) row.add_codes(codes);
}

void unpack_block(const BlockIQ4_XS& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  for (int i = 0; i < 8; ++i) {
    const int biased = get_nibble(block.low_subscale_bits.data(), i) | (block.high_subscale_bits >> 2 * i & 3) << 4;
    row.add<int8_t>(subscale_plane, biased - 32);
    row.add_codes(block.codes[i]);
  }
}

void unpack_block(const BlockMXFP4& block, RowWriter& row) {
  row.add(subscale_plane, block.exponent);
  row.add_codes(block.codes);
}

// ggml's E4M3 has no sign, and its NaN reads as 0. It would read 0xff, which it never writes, as 480.
void unpack_block(const BlockNVFP4& block, RowWriter& row) {
  for (const uint8_t subscale : block.subscales) {
    if (subscale == 0xff) fail(NYBBLE_BAD_FILE, "it has a scale of 0xff, which is no E4M3 number");
    row.add<uint8_t>(subscale_plane, subscale == 0x7f ? 0 : subscale & 0x7f);
  }
  for (const auto& codes : block.codes) row.add_codes(codes);
}

// Writes a byte for each of these nibbles, with `high(i)` above the i-th.
template <size_t count, class High>
void widen(const SplitCodes<count>& nibbles, const High& high, uint8_t* codes) {
  for (size_t i = 0; i < count; ++i) {
    codes[i] = static_cast<uint8_t>((nibbles.bytes[i] & 15) | high(i) << 4);
    codes[count + i] = static_cast<uint8_t>(nibbles.bytes[i] >> 4 | high(count + i) << 4);
  }
}

template <class Block>
void unpack_five_bit_codes(const Block& block, RowWriter& row) {
  Bytes<32> codes;
  widen(
      block.codes, [&](size_t i) { return block.high_bits[i / 8] >> i % 8 & 1; }, codes.data());
  row.add_codes(codes, 5);
}

void unpack_block(const BlockQ5_0& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  unpack_five_bit_codes(block, row);
}

void unpack_block(const BlockQ5_1& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add(offset_plane, block.offset);
  unpack_five_bit_codes(block, row);
}

void unpack_block(const BlockQ5_K& block, RowWriter& row) {
  unpack_six_bit_pairs(block, row);
  Bytes<256> codes;
  for (size_t part = 0; part < 4; ++part) {
    widen(
        block.codes[part], [&](size_t i) { return block.high_bits[i % 32] >> (2 * part + i / 32) & 1; },
        &codes[64 * part]);
  }
  row.add_codes(codes, 5);
}

void unpack_block(const BlockQ6_K& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add(subscale_plane, block.subscales);
  Bytes<256> codes;
  for (size_t half = 0; half < 2; ++half) {
    Bytes<128> high;
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      for (size_t i = 0; i < 32; ++i) high[32 * quarter + i] = block.high_bits[half][i] >> 2 * quarter & 3;
    }
    widen(
        block.codes[half], [&](size_t i) { return high[i]; }, &codes[128 * half]);
  }
  row.add_codes(codes, 6);
}

void unpack_block(const BlockQ8_0& block, RowWriter& row) {
  row.add(scale_plane, block.scale);
  row.add_codes(block.codes, 8);
}

template <class Block>
void read_row(const uint8_t* blocks, int64_t row, QuantizedMatrix& matrix) {
  RowWriter writer(matrix, row);
  const int64_t count = matrix.format.k / Block::weights;
  for (int64_t i = 0; i < count; ++i) unpack_block(reinterpret_cast<const Block*>(blocks)[row * count + i], writer);
}

constexpr Table iq4_table{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct LayerType {
  template <class Block>
  static constexpr LayerType of(std::string_view name, const Format& format) {
    return {name, format, read_row<Block>, Block::weights, sizeof(Block)};
  }

  bool is_fp4() const { return format.table == e2m1_table; }

  std::string_view name;
  Format format;  // but for its sizes
  decltype(&read_row<BlockQ4_0>) read;
  int64_t block_weights;
  int64_t block_bytes;
};

constexpr std::array layer_types{
    LayerType::of<BlockQ4_0>("Q4_0", {.group_size = 32}),
    LayerType::of<BlockQ4_1>("Q4_1", {.group_size = 32, .family = Family::offset}),
    LayerType::of<BlockQ4_K>("Q4_K",
                             {.group_size = 32, .family = Family::offset, .subscale = Subscale::int8, .scale_span = 8}),
    LayerType::of<BlockQ4_0>("IQ4_NL", {.group_size = 32, .family = Family::table, .table = iq4_table}),
    LayerType::of<BlockIQ4_XS>(
        "IQ4_XS",
        {.group_size = 32, .family = Family::table, .subscale = Subscale::int8, .scale_span = 8, .table = iq4_table}),
    LayerType::of<BlockMXFP4>("MXFP4", mxfp4),
    LayerType::of<BlockNVFP4>("NVFP4", nvfp4),
    LayerType::of<BlockQ5_0>("Q5_0", {.group_size = 32, .code_bits = 5}),
    LayerType::of<BlockQ5_1>("Q5_1", {.group_size = 32, .family = Family::offset, .code_bits = 5}),
    LayerType::of<BlockQ5_K>(
        "Q5_K",
        {.group_size = 32, .family = Family::offset, .subscale = Subscale::int8, .scale_span = 8, .code_bits = 5}),
    LayerType::of<BlockQ6_K>("Q6_K", {.group_size = 16, .subscale = Subscale::int8, .scale_span = 16, .code_bits = 6}),
    LayerType::of<BlockQ8_0>("Q8_0", {.group_size = 32, .signed_codes = true, .code_bits = 8}),
};

QuantizedMatrix read_rows(const LayerType& type, const Format& format, const uint8_t* blocks, const Threads& threads) {
  QuantizedMatrix matrix(format);
  threads.for_each(format.n, format.k, [&](int64_t row) { type.read(blocks, row, matrix); });
  return matrix;
}

// A wider type also reads as a plain tensor, and stays one unless it is plainly a layer.
bool is_plain_layer(const Module& module, const Tensor& weight) {
  const Shape& shape = weight.shape;
  if (shape.size() != 2 && (shape.size() != 3 || shape[0] == 1)) return false;
  const Tensor* bias = module.find("bias");
  const bool has_bias = bias != nullptr && bias->float_type() && bias->shape == Shape(shape.begin(), shape.end() - 1);
  return weight.elements() > 0 && module.nested == nullptr && module.parts.size() == (has_bias ? 2 : 1);
}

}  // namespace

bool is_wide_gguf_type(std::string_view type_name) {
  const LayerType* type = std::ranges::find(layer_types, type_name, &LayerType::name);
  return type != layer_types.end() && type->format.is_wide();
}

QuantizedMatrix read_gguf_blocks(std::string_view type_name, std::span<const uint8_t> blocks, int64_t n, int64_t k,
                                 const Threads& threads) {
  const LayerType* type = std::ranges::find(layer_types, type_name, &LayerType::name);
  if (type == layer_types.end()) {
    std::array<std::string_view, layer_types.size()> names;
    std::ranges::transform(layer_types, names.begin(), &LayerType::name);
    fail(NYBBLE_UNSUPPORTED, "the blocks' type is '{}'; it must be one of {}", type_name, fmt::join(names, ", "));
  }
  Layer layer{.shape = {n, k}};
  const Format format = layer.complete(type->format);
  validate(format);
  require(k % type->block_weights == 0, "k is {}; for {} it must be a multiple of {}", k, type->name,
          type->block_weights);
  const int64_t bytes = n * (k / type->block_weights) * type->block_bytes;
  require(std::ssize(blocks) == bytes, "the blocks have {} bytes; {} x {} weights of {} take {}", blocks.size(), n, k,
          type->name, bytes);

  QuantizedMatrix matrix = read_rows(*type, format, blocks.data(), threads);
  if (type->is_fp4()) GlobalScale(nullptr, layer).fill(0, matrix);
  matrix.normalize();
  return matrix;
}

bool recognize_gguf(const Module& module, const Writer& /*writer*/, Layer& layer) {
  const Tensor* weight = module.find("weight");
  if (weight == nullptr || !weight->in_blocks) return false;
  const LayerType* type = std::ranges::find(layer_types, weight->type, &LayerType::name);
  if (type == layer_types.end() || (type->format.is_wide() && !is_plain_layer(module, *weight))) return false;
  layer.format = weight->type;

  // Writers differ on whether they keep leading dimensions of 1.
  Shape shape = weight->shape;
  while (shape.size() > 2 && shape[0] == 1) shape.erase(shape.begin());
  while (shape.size() < 2) shape.insert(shape.begin(), 1);
  layer.set_shape(shape);

  type->is_fp4() ? module.allow_only({"weight", "scale"}) : module.allow_only({"weight"});
  const GlobalScale global_scale(module.find("scale"), layer);
  const Format format = layer.complete(type->format);
  layer.read = [=, experts = layer.experts()](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix = read_rows(*type, format, weight->slab(expert, experts), threads);
    if (type->is_fp4()) global_scale.fill(expert, matrix);
    return matrix;
  };
  return true;
}

}  // namespace nybble::impl::formats
