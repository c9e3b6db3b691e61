// A lane's two rows of one tile, chunk after chunk, as operands of the GEMM.
#pragma once

#include "cuda/common/round_x.hpp"
#include "cuda/dequant/codec.cuh"
#include "cuda/gemm/cta.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shared_memory.cuh"
#include "cuda/ptx/warp.cuh"

namespace nybble::impl::cuda {

// In FP8 a weight is at most 256 and x at most 448. In this unit, f16 holds the sum of as many terms as a GEMM takes.
inline constexpr float fp8_total_unit = 0x1p18F;

// Weights that are rounded to x's type must lie in its range, whatever their scales. So each row is multiplied by a
// factor, which the epilogue takes out again. If x's type cannot hold the scales, the factor also makes their bound a
// power of two: where all of a row's are the same, the error of rounding them would not average out.
template <class Form>
class RowFactors {
 public:
  RowFactors() = default;

  // `row` is the first of the two, and may lie in the padding or past it.
  __device__ RowFactors(const Weights& w, int expert, unsigned row) {
    if constexpr (!Form::f32_x) {
      const auto* bounds = reinterpret_cast<const uint2*>(w.blob_of(expert) + w.layout.scale_bounds_offset());
      bounds += min(row, w.layout.rows - 1U) / 2;
      const uint2 pair = Form::takes_sorted && tail_goes_through_l1(w) ? __ldca(bounds) : __ldcg(bounds);
      const DType type = w.layout.scale_type;
      const bool exact = !Form::fp8 && (type == DType::bf16 || (Operand::is_f16 && type == DType::f16)) &&
                         (has_plain_scales<typename Form::Codec> || !(w.layout.has_subscales || w.layout.rounds_table));
      factors_ = {factor_for(pair.x, exact), factor_for(pair.y, exact)};
    }
  }

  __device__ void apply(float (&values)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float product = __fmul_rn(values[i], i == 0 ? factors_.x : factors_.y);
      values[i] = Form::fp8 ? __fmaf_rn(product, 0, product) : product;  // E4M3 keeps a NaN, but not infinity
    }
  }

  // Returns the unit in which each row's sums count. The sums themselves take what would make it overflow, or what
  // would let a huge alpha overflow before it is applied.
  __device__ float2 settle(float (&sums)[Form::x_tiles][4], float alpha) const {
    if constexpr (Form::f32_x) return {unit, unit};
    constexpr float most = 0x1p126F / unit;
    const float least = Form::fp8 ? 1 / unit : fabsf(alpha) > 0x1p64F ? 1 : 0;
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
    return {unit * kept.x, unit * kept.y};
  }

 private:
  using Operand = typename Form::Operand;

  static constexpr float unit = Operand::unit * (Form::fp8 ? fp8_total_unit * RoundedX::scale_unit : 1);

  // A bound of 2^13 makes weights of up to 256. As it is exactly that power of two, a group's limit can be passed by
  // one.
  static constexpr int fp8_exponent = std::min(13, Form::Group::most_scale_exponent + 1);
  static constexpr int least_exponent = Form::fp8 ? fp8_exponent : Operand::least_scale_exponent;
  static constexpr int most_exponent = Form::fp8 ? fp8_exponent : Form::Group::most_scale_exponent;

  __device__ static float factor_for(uint32_t bound_bits, bool exact) {
    const int exponent = static_cast<int>(bound_bits >> 23) - 127;
    const int shift = min(max(exponent, least_exponent), most_exponent) - exponent;
    const float mantissa = __uint_as_float(127 << 23 | (exact ? 0 : bound_bits & 0x7fffff));
    return __int_as_float((127 + min(shift, 125)) << 23) * ptx::reciprocal(mantissa);
  }

  float2 factors_ = {1, 1};
};

template <class Form>
class GemmDequantizer {
 public:
  using Group = typename Form::Group;
  using Codes = typename Form::Codes;

  __device__ GemmDequantizer(const GemmCall& call, int expert, unsigned row, RowFactors<Form> factors, unsigned lane)
      : layout_(call.w.layout), reader_(call.w, expert, row, lane), factors_(factors) {
    if constexpr (!Form::one_group) reader_.find_slots(0);
  }

  // Where groups are small, the four lanes that share these rows each convert the groups of two steps, and hand them
  // round. With regular groups, an odd step keeps the group of the one before.
  __device__ void begin_chunk(bool regular, ptx::SharedAddress chunk, int index, const SharedLookups& lookups) {
    if (Form::one_group || regular) {
      load_groups<1>(!Form::one_group, chunk, lookups);
    } else {
      if (__builtin_expect(layout_.runs_drift, 0)) reader_.find_slots(index);
      load_groups<2>(false, chunk, lookups);
    }
  }

  // The part of dequantizing a step that waits for shared memory.
  __device__ void fetch(bool regular, int step, typename Codes::Word word, const SharedLookups& lookups) {
    if constexpr (Form::family == Family::table) {
      Form::Codec::levels(word, lookups, fetched_);
    } else {
      fetched_ = word;
    }
    if constexpr (!Form::one_group) {
      uint32_t own[sizeof(Group) / 4];
      uint32_t words[sizeof(Group) / 4] = {};
      memcpy(own, &own_[step % 2], sizeof own);
      if (step % 2 == 1) memcpy(words, &group_, sizeof words);
#pragma unroll
      for (size_t i = 0; i < std::size(words); ++i) {
        words[i] = ptx::from_quad_or(step % 2 == 0 || !regular, own[i], step / 2, words[i]);
      }
      memcpy(&group_, words, sizeof words);
    }
  }

  __device__ void dequantize(uint32_t (&operand)[4]) const { group().dequantize(fetched_, operand); }

  __device__ const Group& group() const { return Form::one_group ? own_[0] : group_; }

 private:
  template <int Steps>
  __device__ void load_groups(bool regular, ptx::SharedAddress chunk, const SharedLookups& lookups) {
    Affines<2> affines[Steps];
    reader_.read(regular, chunk, lookups, affines);
#pragma unroll
    for (int i = 0; i < Steps; ++i) {
      factors_.apply(affines[i].scales);
      if constexpr (Form::family == Family::offset) factors_.apply(affines[i].offsets);
      const ptx::SharedAddress zeros = chunk + layout_.zeros_offset + Codes::zeros_offset(reader_.group_index(i));
      own_[i] = Group::make(affines[i], Codes::load_tile_zeros(Group::takes_zeros && layout_.has_zeros, zeros));
    }
  }

  const Layout& layout_;
  AffineReader<typename Form::Codec, 2> reader_;
  RowFactors<Form> factors_;
  Group own_[2] = {};
  Group group_;
  std::conditional_t<Form::family == Family::table, uint32_t[4], typename Codes::Word> fetched_;
};

}  // namespace nybble::impl::cuda
