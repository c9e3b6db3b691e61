// What every kernel ends with: alpha, c, the bias and the gate, and the store of y.
#pragma once

#include "core/operation.hpp"
#include "cuda/common/elements.cuh"
#include "cuda/ptx/math.cuh"

namespace nybble::impl::cuda {

// The roundings of the epilogue are spelled out, because the compiler might otherwise fuse them differently in two
// instantiations whose bits must agree.
__device__ inline float weigh(const Epilogue& epilogue, float sum, float unit) {
  return __fmul_rn(__fmul_rn(epilogue.alpha, sum), unit);
}

// Gate::activate and Gate::apply, on the special-function unit.
__device__ inline float activate(const Gate& gate, float g) {
  g = gate.clamp_gate(g);
  const float square = fminf(__fmul_rn(g, g), Gate::max_square);
  float slope = gate.slope[5];
#pragma unroll
  for (int i = 4; i >= 0; --i) slope = __fmaf_rn(slope, square, gate.slope[i]);
  const float sigmoid = ptx::reciprocal(__fadd_rn(1, ptx::power_of_two(__fmul_rn(g, slope))));
  return __fmul_rn(gate.squares ? __fmul_rn(g, g) : g, sigmoid);
}

__device__ inline float apply_gate(const Gate& gate, float g, float u) {
  return __fmul_rn(activate(gate, g), __fadd_rn(gate.clamp_up(u), gate.up_offset));
}

// For rows `row` and `row` + 1 of the weights, or twice for the first. Adding -0 changes no number, not even a zero.
__device__ inline float2 load_biases(const Epilogue& epilogue, int expert, int row, bool two_rows) {
  if (epilogue.bias.data == nullptr) return {-0.0F, -0.0F};
  const auto of_row = [&](unsigned stored) {
    return load_element(epilogue.bias, expert, epilogue.gate.source_row<unsigned>(stored, epilogue.bias.columns));
  };
  return {of_row(row), of_row(two_rows ? row + 1 : row)};
}

// A lane's share of 16 x 8 results: outputs `output` and `output` + 1 of tokens `token` and `token` + 1, the token
// changing first. The second of either may not exist. With a gate, the two outputs become one.
class ResultQuad {
 public:
  __device__ ResultQuad(const Epilogue& epilogue, int expert, int token, int output, bool two_tokens, bool two_outputs)
      : epilogue_(epilogue),
        expert_(expert),
        token_(token),
        output_(output),
        two_tokens_(two_tokens),
        two_outputs_(two_outputs) {
    const View& y = epilogue.y;
    y_rows_[0] = y.row(token) + int64_t{epilogue.gate.has_gate_rows() ? output >> 1 : output} * size_of(y.dtype);
    y_rows_[1] = y_rows_[0] + y.row_stride * size_of(y.dtype);
  }

  // Writes y from sums that count in a unit for each output.
  __device__ void finish(float (&sums)[4], float2 units) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = weigh(epilogue_, sums[i], i < 2 ? units.x : units.y);
    if (__builtin_expect(epilogue_.c.data != nullptr || epilogue_.bias.data != nullptr || epilogue_.gate.exists(), 0)) {
      if (epilogue_.c.data != nullptr) add(epilogue_.c, epilogue_.beta, sums);
      const float2 bias = load_biases(epilogue_, expert_, output_, two_outputs_);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = __fadd_rn(sums[i], i < 2 ? bias.x : bias.y);
      if (epilogue_.gate.exists()) apply(epilogue_.gate, sums);
    }
    if (epilogue_.y.dtype == DType::f32) {
      store<float>(sums, [](float value) { return value; });
    } else {
      store<uint16_t>(sums, [f16 = epilogue_.y.dtype == DType::f16](float value) { return to_16_bits(f16, value); });
    }
  }

 private:
  __device__ bool exists(int i) const {
    return (i % 2 == 0 || two_tokens_) && (i / 2 == 0 || (two_outputs_ && !epilogue_.gate.has_gate_rows()));
  }

  __device__ static void apply(const Gate& gate, float (&sums)[4]) {
    if (gate.has_gate_rows()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) sums[i] = apply_gate(gate, sums[i], sums[2 + i]);
      return;
    }
    // Not unrolled, to keep every kernel short.
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const float activated = activate(gate, sums[0]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = j < 3 ? sums[j + 1] : activated;
    }
  }

  // values += factor * view
  __device__ void add(const View& view, float factor, float (&values)[4]) const {
    float terms[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      terms[i] = load_element(view, token_ + (two_tokens_ ? i % 2 : 0), output_ + (two_outputs_ ? i / 2 : 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = __fmaf_rn(factor, terms[i], values[i]);
  }

  template <class Element, class Convert>
  __device__ void store(const float (&values)[4], const Convert& convert) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Element element = convert(values[i]);
      if (exists(i)) reinterpret_cast<Element*>(y_rows_[i % 2])[i / 2] = element;
    }
  }

  const Epilogue& epilogue_;
  std::byte* y_rows_[2];
  int expert_;
  int token_;
  int output_;
  bool two_tokens_;
  bool two_outputs_;
};

}  // namespace nybble::impl::cuda
