// bitsandbytes NF4 and FP4: w = quant_map[code] * absmax[block], over the flattened matrix, with the first code of a
// byte in its high nibble. The shape and the block size are JSON in a tensor of bytes.
#include <numeric>

#include "formats/json.hpp"
#include "formats/packing.hpp"

namespace nybble::impl::formats {
namespace {

int64_t size_in(const Json& value, const char* key, const Tensor& state) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() - 1 >= 1 << 30) {
    fail(NYBBLE_BAD_FILE, "the {} in tensor '{}' is missing, or not from 1 to 2^30", key, state.name);
  }
  return value.get<int64_t>();
}

// The scales of the blocks. With double quantization they are bytes, and are themselves quantized in blocks.
class BlockScales {
 public:
  BlockScales(const Module& module, const Json& state, const Tensor& state_tensor, int64_t blocks) {
    const Json& offset = member(state, "nested_offset");
    const bool nested = !offset.is_null() || module.find("weight.nested_absmax") != nullptr;
    scales_ = &module.get("weight.absmax", nested ? "U8" : "F32", {blocks});
    if (!nested) return;
    if (!offset.is_number()) fail(NYBBLE_BAD_FILE, "tensor '{}' has no nested_offset", state_tensor.name);
    offset_ = offset.get<float>();
    span_ = size_in(member(state, "nested_blocksize"), "nested_blocksize", state_tensor);
    table_ = &module.get("weight.nested_quant_map", "F32", {256});
    factors_ = &module.get("weight.nested_absmax", "F32", {ceil_div(blocks, span_)});
  }

  float operator[](int64_t block) const {
    if (table_ == nullptr) return load_unaligned<float>(scales_->data, block);
    return load_unaligned<float>(table_->data, scales_->data[block]) *
               load_unaligned<float>(factors_->data, block / span_) +
           offset_;
  }

 private:
  const Tensor* scales_;
  const Tensor* table_ = nullptr;
  const Tensor* factors_ = nullptr;
  int64_t span_ = 1;
  float offset_ = 0;
};

// A block that runs on into the next row is cut into groups that do not, each with a copy of its scale.
int64_t group_size_within_rows(int64_t k, int64_t block_size) {
  const int64_t size = std::gcd(k, block_size);
  if (size % group_granule == 0) return size;
  fail(NYBBLE_UNSUPPORTED, "its blocks of {} cross rows of {} inputs at places that are no multiple of {}", block_size,
       k, group_granule);
}

}  // namespace

bool recognize_bitsandbytes(const Module& module, const Writer& /*writer*/, Layer& layer) {
  const bool is_fp4 = module.find("weight.quant_state.bitsandbytes__fp4") != nullptr;
  const char* state_part = is_fp4 ? "weight.quant_state.bitsandbytes__fp4" : "weight.quant_state.bitsandbytes__nf4";
  if (module.find(state_part) == nullptr && module.find("weight.absmax") == nullptr) return false;
  layer.format = is_fp4 ? "bitsandbytes FP4" : "bitsandbytes NF4";
  module.allow_only(
      {"weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", state_part});

  const Tensor& state_tensor = module.get(state_part);
  const Json state = parse_json_object(state_tensor.contents(), fmt::format("tensor '{}'", state_tensor.name));
  Shape shape;
  for (const Json& size : member(state, "shape")) shape.push_back(size_in(size, "shape", state_tensor));
  layer.set_shape(shape);

  // The same bytes may be labelled as any type.
  const Tensor& codes = module.get("weight");
  const int64_t per_expert = layer.n() * layer.k();
  const int64_t block_size = size_in(member(state, "blocksize"), "blocksize", state_tensor);
  const int64_t group_size = group_size_within_rows(layer.k(), block_size);
  if (codes.bytes % layer.experts() != 0 || codes.bytes / layer.experts() != static_cast<uint64_t>(per_expert / 2)) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' has {} bytes, which is not half of what its quant_state counts", codes.name,
         codes.bytes);
  }
  const BlockScales scales(module, state, state_tensor, ceil_div(2 * std::ssize(codes.contents()), block_size));
  const Table table = load_unaligned<Table>(module.get("weight.quant_map", "F32", {16}).contents().data());
  const Format format =
      layer.complete({.group_size = group_size, .scale_type = DType::f32, .family = Family::table, .table = table});

  layer.read = [=, &codes](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    threads.for_each(format.n, format.k, [&](int64_t row) {
      const int64_t first = expert * per_expert + row * format.k;
      copy_swapping_nibbles({codes.data + first / 2, codes.data + (first + format.k) / 2}, matrix.code_row(row));
      uint8_t* row_scales = matrix.plane_row(scale_plane, row);
      for (int64_t group = 0; group < format.groups; ++group) {
        store_unaligned(row_scales, group, scales[(first + group * group_size) / block_size]);
      }
    });
    return matrix;
  };
  return true;
}

}  // namespace nybble::impl::formats
