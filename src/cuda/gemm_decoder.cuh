// A lane's two rows of one tile, chunk after chunk, as operands of the GEMM kernel.
#pragma once

#include "cuda/gemm_block.cuh"
#include "cuda/gemm_groups.cuh"

namespace nybble::impl::cuda {

// Weights that are rounded to x's type must lie in its range, whatever their scales. So each row is multiplied by a
// factor, which the epilogue takes out again. If x's type cannot hold the scales, the factor also makes the largest a
// power of two: where all of a row's are the same, the error of rounding them would not average out.
template <class Form>
class RowFactors {
 public:
  RowFactors() = default;

  // `row` is the first of the two, and may lie in the padding or past it.
  __device__ RowFactors(const Weights& w, unsigned row) {
    if constexpr (!Form::f32_x) {
      const auto* largest = reinterpret_cast<const uint2*>(w.blob + w.layout.largest_scales_offset());
      const uint2 pair = __ldg(largest + min(row, w.layout.rows - 1U) / 2);
      const bool exact = w.layout.scale_type == DType::bf16 || (Operand::is_f16 && w.layout.scale_type == DType::f16);
      factors_ = {factor_for(pair.x, exact), factor_for(pair.y, exact)};
    }
  }

  __device__ float2 times(float2 scales) const { return {scales.x * factors_.x, scales.y * factors_.y}; }

  // Returns the unit in which each row's sums count. The sums themselves take what would make it overflow, or what
  // would let a huge alpha overflow before it is applied.
  __device__ float2 settle(float (&sums)[Form::pieces][4], float alpha) const {
    if constexpr (Form::f32_x) return {Operand::unit, Operand::unit};
    constexpr float most = 0x1p126F / Operand::unit;
    const float least = fabsf(alpha) > 0x1p64F ? 1 : 0;
    const float2 inverses{ptx::reciprocal(factors_.x), ptx::reciprocal(factors_.y)};
    const float2 kept{fminf(fmaxf(inverses.x, least), most), fminf(fmaxf(inverses.y, least), most)};
    if (__builtin_expect(kept.x != inverses.x || kept.y != inverses.y, 0)) {
      const float2 rest{kept.x == inverses.x ? 1 : inverses.x * ptx::reciprocal(kept.x),
                        kept.y == inverses.y ? 1 : inverses.y * ptx::reciprocal(kept.y)};
#pragma unroll
      for (float(&quad)[4] : sums) {
#pragma unroll
        for (int i = 0; i < 4; ++i) quad[i] *= i < 2 ? rest.x : rest.y;
      }
    }
    return {Operand::unit * kept.x, Operand::unit * kept.y};
  }

 private:
  using Operand = typename Form::Operand;

  __device__ static float factor_for(uint32_t largest_bits, bool exact) {
    const int exponent = static_cast<int>(largest_bits >> 23) - 127;
    const int shift = min(max(exponent, Operand::least_scale_exponent), Operand::most_scale_exponent) - exponent;
    const float mantissa = __uint_as_float(127 << 23 | (exact ? 0 : largest_bits & 0x7fffff));
    return __int_as_float((127 + min(shift, 125)) << 23) * ptx::reciprocal(mantissa);
  }

  float2 factors_ = {1, 1};
};

template <class Form>
class GemmDecoder {
 public:
  using Group = typename Form::Group;

  __device__ GemmDecoder(const GemmCall& call, unsigned row, RowFactors<Form> factors, unsigned lane)
      : layout_(call.w.layout),
        steps_(call.geometry.groups),
        factors_(factors),
        in_slot_(Layout::group_index(0, row % strip_rows)),
        lane_(lane),
        phase_(Form::one_group ? 0
                               : ptx::pinned<unsigned>(first_chunk_of_block(call) * chunk_steps) %
                                     ptx::pinned<unsigned>(steps_.steps)) {}

  // Where groups are small, the four lanes that share these rows each convert the groups of two steps, and hand them
  // round. That costs the same for any size of group, and takes no branch.
  __device__ void begin_chunk(ptx::SharedAddress chunk) {
    if constexpr (Form::one_group) {
      groups_[0] = load_group(chunk, 0);
    } else {
      groups_[0] = load_group(chunk, steps_.slot(phase_, lane_ % 4 * 2));
      groups_[1] = load_group(chunk, steps_.slot(phase_, lane_ % 4 * 2 + 1));
      phase_ = steps_.next_phase(phase_);
    }
  }

  __device__ Group group_of(int step) const {
    if constexpr (Form::one_group) {
      return groups_[0];
    } else {
      uint32_t words[sizeof(Group) / 4];
      memcpy(words, &groups_[step % 2], sizeof words);
#pragma unroll
      for (uint32_t& word : words) word = __shfl_sync(~0U, word, step / 2, 4);
      Group group;
      memcpy(&group, words, sizeof words);
      return group;
    }
  }

 private:
  __device__ Group load_group(ptx::SharedAddress chunk, int slot) const {
    const int at = slot * strip_rows + in_slot_;
    const bool f32 = layout_.scale_type == DType::f32;
    const float2 scales =
        ptx::load_two_floats(chunk + chunk_code_bytes + at * (f32 ? 4 : 2), f32, layout_.scale_type == DType::f16);
    const bool has_zeros = Group::takes_zeros && layout_.has_zeros;
    const uint32_t zeros = ptx::load_byte_or(has_zeros, chunk + layout_.zeros_offset + (at >> 1), 0x88);
    return Group::make(factors_.times(scales), zeros);
  }

  const Layout& layout_;
  const GroupSteps& steps_;
  RowFactors<Form> factors_;
  int in_slot_;
  unsigned lane_;
  int phase_;  // of the next chunk
  Group groups_[Form::one_group ? 1 : 2];
};

}  // namespace nybble::impl::cuda
