// GGUF's Q4_0: w = scale * (code - 8), in blocks of 32 inputs. A block is an f16 scale and 16 bytes, whose low
// nibbles are the first 16 codes and whose high nibbles are the last 16.
#include <array>

#include "formats/packing.hpp"

namespace nybble::impl::formats {
namespace {

constexpr int64_t block_weights = 32;

struct Block {
  uint16_t scale;
  std::array<uint16_t, 8> byte_pairs;
};
static_assert(sizeof(Block) == 18);

QuantizedMatrix read(const Tensor& weight, const Format& format, const Threads& threads) {
  QuantizedMatrix matrix(format);
  threads.for_each(format.n, format.k, [&](int64_t row) {
    uint8_t* scales = matrix.scale_row(row);
    uint8_t* codes = matrix.code_row(row);
    for (int64_t group = 0; group < format.groups; ++group) {
      const auto block = load_unaligned<Block>(weight.data, row * format.groups + group);
      std::array<uint8_t, block_weights / 2> in_order;
      for (int i = 0; i < 8; ++i) {
        const uint16_t pair = block.byte_pairs[i];
        in_order[i] = (pair & 0x0f) | (pair >> 4 & 0xf0);
        in_order[i + 8] = (pair >> 4 & 0x0f) | (pair >> 8 & 0xf0);
      }
      store_unaligned(scales, group, block.scale);
      store_unaligned(codes, group, in_order);
    }
  });
  matrix.normalize();
  return matrix;
}

}  // namespace

bool recognize_q4_0(const Module& module, const Config& /*config*/, Layer& layer) {
  const Tensor* weight = module.find("weight");
  if (weight == nullptr || weight->type != "Q4_0") return false;
  layer.format = "Q4_0";
  layer.shape = weight->shape;

  // Writers differ on whether they keep leading dimensions of 1.
  while (layer.shape.size() > 2 && layer.shape[0] == 1) layer.shape.erase(layer.shape.begin());
  while (layer.shape.size() < 2) layer.shape.insert(layer.shape.begin(), 1);
  if (layer.shape.size() > 2) {
    fail(NYBBLE_UNSUPPORTED, "tensor '{}' is {}, a stack of matrices", weight->name, weight->type_and_shape());
  }
  module.allow_only({"weight"});

  const int64_t k = layer.shape[1];
  layer.group_size = checked_group_size(k, block_weights);
  const Format format{.n = layer.shape[0], .k = k, .group_size = layer.group_size, .groups = k / block_weights};
  layer.read = [weight, format](const Threads& threads) { return read(*weight, format, threads); };
  return true;
}

}  // namespace nybble::impl::formats
