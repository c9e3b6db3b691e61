// Writes a warp's tile of the GEMM's sums to y, straight from its registers.
#pragma once

#include <numeric>

#include "cuda/common/epilogue.cuh"
#include "cuda/gemm/cta.cuh"

namespace nybble::impl::cuda {

// A lane has outputs `output` and `output` + 1, for two tokens of each x tile or for the two parts of one f32 token.
template <class Form>
class TileWriter {
 public:
  using Sums = float[Form::x_tiles][4];

  __device__ TileWriter(const GemmCall& call, int expert, int output, float2 units, int first_token, int tokens,
                        int lane)
      : call_(call),
        expert_(expert),
        output_(output),
        units_(units),
        token_(first_token + lane % 4 * lane_tokens),
        tokens_left_(tokens - lane % 4 * lane_tokens) {}

  __device__ void write(Sums& sums) const {
    if (output_ >= call_.w.layout.rows) return;
    const Stores stores = Form::f32_x ? Stores::elements : call_.stores;
    if (stores == Stores::pairs) {
      write_pairs<false>(sums);
    } else if (stores == Stores::pairs_with_addends) {
      write_pairs<true>(sums);
    } else if (stores == Stores::gated && !gate_spills) {
      write_gated(sums);
    } else {
      write_elements(sums);
    }
  }

 private:
  static constexpr int lane_tokens = Form::f32_x ? 1 : 2;
  static constexpr int x_tile_tokens = 4 * lane_tokens;

  // ptxas cannot fit write_gated into this one kernel.
  static constexpr bool gate_spills = Form::block_m == 192 && Form::family == Family::table;

  __device__ DType plain_type() const {
    return Form::fp8 ? call_.epilogue.y.dtype : Form::Operand::is_f16 ? DType::f16 : DType::bf16;
  }

  // Walks down a view through the lane's tokens: 0, 1, 8, 9, 16 and so on.
  template <class Word>
  class Walk {
   public:
    __device__ Walk(const View& view, int token, int output)
        : pitch_(view.row_stride * 2), at_(view.data + token * pitch_ + int64_t{output} * 2) {}

    __device__ Word* next(int index) {
      auto* word = reinterpret_cast<Word*>(at_);
      __builtin_assume(__isGlobal(word));
      at_ += index % 2 == 0 ? pitch_ : (x_tile_tokens - 1) * pitch_;
      asm("" : "+l"(at_));  // or the compiler multiplies each address out anew
      return word;
    }

   private:
    int64_t pitch_;
    std::byte* at_;
  };

  // The body is long, so it is unrolled only so far that moving the next x tile to the front stays cheap.
  __device__ void write_elements(Sums& sums) const {
    constexpr int longest_run = 16;
#pragma unroll
    for (int first = 0; first < Form::x_tiles; first += longest_run) {
      const int run = std::min(longest_run, Form::x_tiles - first);
#pragma unroll 1
      for (int token = first * x_tile_tokens; token < min(tokens_left_, (first + run) * x_tile_tokens);
           token += x_tile_tokens) {
        float(&quad)[4] = sums[first];
        if constexpr (Form::f32_x) {
          quad[0] += quad[1];
          quad[2] += quad[3];
        }
        ResultQuad(call_.epilogue, expert_, token_ + token, output_, !Form::f32_x && token + 1 < tokens_left_,
                   output_ + 1 < call_.w.layout.rows)
            .finish(quad, units_);
#pragma unroll
        for (int i = 0; i < (run - 1) * 4; ++i) sums[first + i / 4][i % 4] = sums[first + 1 + i / 4][i % 4];
      }
    }
  }

  // The usual case, with the same roundings: y and c have x's type, or for FP8 x either 16-bit one, and both outputs
  // are one aligned word of them. A warp's store then fills four whole sectors.
  template <bool Addends>
  __device__ void write_pairs(const Sums& sums) const {
    constexpr int batch = std::gcd(Form::x_tiles, 4);  // x tiles whose c is loaded before any store, as c may be y
    const Epilogue& epilogue = call_.epilogue;
    Walk<uint32_t> y_words(epilogue.y, token_, output_);
    Walk<uint32_t> c_words(epilogue.c, token_, output_);
    const bool has_c = Addends && epilogue.c.data != nullptr;
    const float2 bias = Addends ? load_biases(epilogue, expert_, output_, true) : float2{};
#pragma unroll
    for (int first = 0; first < Form::x_tiles; first += batch) {
      if (first * x_tile_tokens >= tokens_left_) break;
      const auto token_of = [&](int i) { return (first + i / 2) * x_tile_tokens + i % 2; };
      uint32_t c[2 * batch];
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        const uint32_t* word = c_words.next(i);
        c[i] = has_c && token_of(i) < tokens_left_ ? *word : 0x80008000;
      }
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        const float(&quad)[4] = sums[first + i / 2];
        float2 y{weigh(epilogue, quad[i % 2], units_.x), weigh(epilogue, quad[2 + i % 2], units_.y)};
        if constexpr (Addends) {
          const float beta = has_c ? epilogue.beta : 1;
          const float2 addends = to_floats(plain_type(), c[i]);
          y.x = __fadd_rn(__fmaf_rn(beta, addends.x, y.x), bias.x);
          y.y = __fadd_rn(__fmaf_rn(beta, addends.y, y.y), bias.y);
        }
        uint32_t* word = y_words.next(i);
        const uint32_t rounded = to_word(plain_type(), y);
        if (token_of(i) < tokens_left_) *word = rounded;
      }
    }
  }

  // The same with a gate, which makes one output of the two, and takes no c.
  __device__ void write_gated(const Sums& sums) const {
    constexpr int batch = 2;  // x tiles whose activations overlap
    const Epilogue& epilogue = call_.epilogue;
    Walk<uint16_t> y_elements(epilogue.y, token_, output_ >> 1);
    const float2 bias = load_biases(epilogue, expert_, output_, true);
#pragma unroll
    for (int first = 0; first < Form::x_tiles; first += batch) {
      if (first * x_tile_tokens >= tokens_left_) break;
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        const float(&quad)[4] = sums[first + i / 2];
        const float y = apply_gate(epilogue.gate, __fadd_rn(weigh(epilogue, quad[i % 2], units_.x), bias.x),
                                   __fadd_rn(weigh(epilogue, quad[2 + i % 2], units_.y), bias.y));
        uint16_t* element = y_elements.next(i);
        if ((first + i / 2) * x_tile_tokens + i % 2 < tokens_left_)
          *element = to_16_bits(plain_type() == DType::f16, y);
      }
    }
  }

  const GemmCall& call_;
  int expert_;
  int output_;
  float2 units_;
  int token_;
  int tokens_left_;
};

}  // namespace nybble::impl::cuda
