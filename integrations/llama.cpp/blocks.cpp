#include "blocks.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace nybble::ggml {
namespace {

// Writes blocks field by field, each from the next values of one of a matrix's arrays.
class BlockWriter {
 public:
  BlockWriter(const Arrays& arrays, std::byte* blocks)
      : codes_(arrays.codes),
        scales_(static_cast<const uint8_t*>(arrays.scales)),
        offsets_(static_cast<const uint8_t*>(arrays.offsets)),
        subscales_(arrays.subscales),
        suboffsets_(arrays.suboffsets),
        out_(reinterpret_cast<uint8_t*>(blocks)) {}

  BlockWriter& scale() { return copy(scales_, sizeof(ggml_fp16_t)); }
  BlockWriter& offset() { return copy(offsets_, sizeof(ggml_fp16_t)); }
  BlockWriter& subscales(int count) { return copy(subscales_, count); }

  // In each run of bytes, the low nibbles hold the first half of its codes.
  BlockWriter& codes(int runs, int run_bytes) {
    const auto code = [this](int i) { return codes_[i / 2] >> i % 2 * 4 & 15; };
    for (int run = 0; run < runs; ++run, codes_ += run_bytes) {
      for (int i = 0; i < run_bytes; ++i) *out_++ = code(i) | code(run_bytes + i) << 4;
    }
    return *this;
  }

  // Q4_K's eight subscales and minimums. The last four of each borrow the spare bits of the first four.
  BlockWriter& six_bit_pairs() {
    for (int i = 0; i < 4; ++i) {
      const auto minimum = [this](int group) { return -static_cast<int8_t>(suboffsets_[group]); };
      out_[i] = subscales_[i] | subscales_[i + 4] >> 4 << 6;
      out_[i + 4] = minimum(i) | minimum(i + 4) >> 4 << 6;
      out_[i + 8] = (subscales_[i + 4] & 15) | minimum(i + 4) << 4;
    }
    subscales_ += 8;
    suboffsets_ += 8;
    out_ += 12;
    return *this;
  }

  // IQ4_XS's eight subscales, plus 32: the high two bits of each, and then the low four.
  BlockWriter& split_subscales() {
    uint64_t bits = 0;
    for (int i = 0; i < 8; ++i) {
      const uint64_t biased = static_cast<int8_t>(*subscales_++) + 32;
      bits |= biased >> 4 << 2 * i | (biased & 15) << (16 + 4 * i);
    }
    out_ = std::copy_n(reinterpret_cast<const uint8_t*>(&bits), 6, out_);
    return *this;
  }

 private:
  BlockWriter& copy(const uint8_t*& from, int bytes) {
    out_ = std::copy_n(std::exchange(from, from + bytes), bytes, out_);
    return *this;
  }

  const uint8_t* codes_;
  const uint8_t* scales_;
  const uint8_t* offsets_;
  const uint8_t* subscales_;
  const uint8_t* suboffsets_;
  uint8_t* out_;
};

struct BlockType {
  ggml_type type;
  const char* name;
  void (*write_block)(BlockWriter&);
};

constexpr auto block_types = std::to_array<BlockType>({
    {GGML_TYPE_Q4_0, "Q4_0", [](BlockWriter& block) { block.scale().codes(1, 16); }},
    {GGML_TYPE_Q4_1, "Q4_1", [](BlockWriter& block) { block.scale().offset().codes(1, 16); }},
    {GGML_TYPE_Q4_K, "Q4_K", [](BlockWriter& block) { block.scale().offset().six_bit_pairs().codes(4, 32); }},
    {GGML_TYPE_IQ4_NL, "IQ4_NL", [](BlockWriter& block) { block.scale().codes(1, 16); }},
    {GGML_TYPE_IQ4_XS, "IQ4_XS", [](BlockWriter& block) { block.scale().split_subscales().codes(8, 16); }},
    {GGML_TYPE_MXFP4, "MXFP4", [](BlockWriter& block) { block.subscales(1).codes(1, 16); }},
    {GGML_TYPE_NVFP4, "NVFP4", [](BlockWriter& block) { block.subscales(4).codes(4, 8); }},
});

const BlockType* find(ggml_type type) { return std::ranges::find(block_types, type, &BlockType::type); }

}  // namespace

bool is_4_bit(ggml_type type) { return find(type) != block_types.end(); }

QuantizedMatrix read_blocks(const ggml_tensor& tensor, const std::byte* blocks, const Threads& threads) {
  return from_gguf(find(tensor.type)->name, {blocks, tensor.nb[2]}, tensor.ne[1], tensor.ne[0], threads);
}

void write_blocks(const QuantizedMatrix& matrix, ggml_type type, std::byte* blocks) {
  const Arrays arrays = matrix.arrays();
  const auto write_block = find(type)->write_block;
  BlockWriter writer(arrays, blocks);
  for (int64_t left = arrays.n * arrays.k / ggml_blck_size(type); left > 0; --left) write_block(writer);
}

}  // namespace nybble::ggml
