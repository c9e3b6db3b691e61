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
      : bits_(arrays.code_bits),
        codes_(arrays.codes),
        scales_(static_cast<const uint8_t*>(arrays.scales)),
        offsets_(static_cast<const uint8_t*>(arrays.offsets)),
        subscales_(arrays.subscales),
        suboffsets_(arrays.suboffsets),
        out_(reinterpret_cast<uint8_t*>(blocks)) {}

  BlockWriter& scale() { return copy(scales_, sizeof(ggml_fp16_t)); }
  BlockWriter& offset() { return copy(offsets_, sizeof(ggml_fp16_t)); }
  BlockWriter& subscales(int count) { return copy(subscales_, count); }

  BlockWriter& bytes(int count) { return copy(codes_, count); }

  // The low four bits of the next codes. In each run of bytes, the low nibbles hold the first half of its codes.
  BlockWriter& codes(int runs, int run_bytes) {
    for (int first = 0; first < 2 * runs * run_bytes; first += 2 * run_bytes) {
      for (int i = first; i < first + run_bytes; ++i) *out_++ = (code(i) & 15) | code(run_bytes + i) << 4;
    }
    codes_ += 2 * runs * run_bytes * bits_ / 8;
    return *this;
  }

  // The fifth bits of the next codes. Those of one byte are `pitch` codes apart.
  BlockWriter& fifth_bits(int bytes, int pitch) {
    for (int i = 0; i < bytes; ++i, ++out_) {
      *out_ = 0;
      for (int bit = 0; bit < 8; ++bit) *out_ |= code(pitch == 1 ? 8 * i + bit : i + bit * pitch) >> 4 << bit;
    }
    return *this;
  }

  // Q6_K's codes: the low nibbles of both halves, and then their top two bits.
  BlockWriter& six_bit_codes() {
    uint8_t* high = out_ + 128;
    for (int i = 0; i < 64; ++i) {
      high[i] = 0;
      for (int quarter = 0; quarter < 4; ++quarter)
        high[i] |= code(i / 32 * 128 + quarter * 32 + i % 32) >> 4 << 2 * quarter;
    }
    codes(2, 64).out_ += 64;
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
  int code(int index) const {
    const uint8_t* first = codes_ + index * bits_ / 8;
    const int shift = index * bits_ % 8;
    return (first[0] | (shift + bits_ > 8 ? first[1] << 8 : 0)) >> shift & ((1 << bits_) - 1);
  }

  BlockWriter& copy(const uint8_t*& from, int bytes) {
    out_ = std::copy_n(std::exchange(from, from + bytes), bytes, out_);
    return *this;
  }

  int bits_;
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
    {GGML_TYPE_Q5_0, "Q5_0", [](BlockWriter& block) { block.scale().fifth_bits(4, 1).codes(1, 16); }},
    {GGML_TYPE_Q5_1, "Q5_1", [](BlockWriter& block) { block.scale().offset().fifth_bits(4, 1).codes(1, 16); }},
    {GGML_TYPE_Q5_K, "Q5_K",
     [](BlockWriter& block) { block.scale().offset().six_bit_pairs().fifth_bits(32, 32).codes(4, 32); }},
    {GGML_TYPE_Q6_K, "Q6_K", [](BlockWriter& block) { block.six_bit_codes().subscales(16).scale(); }},
    {GGML_TYPE_Q8_0, "Q8_0", [](BlockWriter& block) { block.scale().bytes(32); }},
});

const BlockType* find(ggml_type type) { return std::ranges::find(block_types, type, &BlockType::type); }

}  // namespace

bool is_taken(ggml_type type) { return find(type) != block_types.end(); }

QuantizedMatrix read_blocks(const ggml_tensor& tensor, const std::byte* blocks, const Threads& threads) {
  return from_gguf(find(tensor.type)->name, {blocks, tensor.nb[2]}, tensor.ne[1], tensor.ne[0], threads);
}

void write_blocks(const QuantizedMatrix& matrix, ggml_type type, std::byte* blocks) {
  const Arrays arrays = matrix.wide_arrays();
  const auto write_block = find(type)->write_block;
  BlockWriter writer(arrays, blocks);
  for (int64_t left = arrays.n * arrays.k / ggml_blck_size(type); left > 0; --left) write_block(writer);
}

}  // namespace nybble::ggml
