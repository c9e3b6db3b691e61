// How the GEMV walks through a chunk's groups: when it loads their zero points and scales, and which lane does. A
// dequantizer serves a lane's four rows, two in each tile of a strip. Sums are SumSteps long; with 1, groups may have
// any size.
#pragma once

#include "cuda/dequant/floats.cuh"
#include "cuda/dequant/offset.cuh"
#include "cuda/dequant/table.cuh"
#include "cuda/dequant/zero_point.cuh"

namespace nybble::impl::cuda {

// For nibbles with integer zero points. Each lane loads its own, which costs least where groups are long.
template <class OfCodec, class OperandType, int SumSteps>
class IntegerDequantizer {
 public:
  using Codec = OfCodec;
  using Codes = typename Codec::Codes;
  using Operand = OperandType;
  static constexpr int sum_steps = SumSteps;

  __device__ IntegerDequantizer(const Weights& w, int /*expert*/, int /*strip*/, int lane,
                                ptx::SharedAddress /*lookups*/)
      : groups_(w.layout.groups),
        f32_scales_(w.layout.scale_type == DType::f32),
        f16_scales_(w.layout.scale_type == DType::f16),
        has_zeros_(w.layout.has_zeros),
        slot_scale_bytes_(strip_rows * size_of(w.layout.scale_type)),
        scales_offset_(chunk_code_bytes(Codes::bits) +
                       Layout::group_index(0, Layout::nibble_row(lane, 0)) * size_of(w.layout.scale_type)),
        zeros_offset_(w.layout.zeros_offset +
                      Codes::zeros_offset(Layout::group_index(0, Layout::nibble_row(lane, 0)))) {}

  __device__ void begin_chunk(ptx::SharedAddress chunk, int index) {
    chunk_ = chunk;
    index_ = index;
  }

  // A group's zeros are needed from its first step, and its scales only after its last.
  __device__ void begin_sum(int step) {
    slot_ = SumSteps == 1 ? groups_.slot(index_, step) : step / SumSteps;
    const ptx::SharedAddress zeros = chunk_ + zeros_offset_ + Codes::zeros_offset(slot_ * strip_rows);
    Codes::template load_strip_zeros<Operand>(has_zeros_, zeros, minus_zeros_);
  }

  __device__ void dequantize(int /*step*/, int tile, typename Codes::Word word, uint32_t (&levels)[4]) const {
    const auto of_tile = [tile](Pair both) { return tile == 0 ? both.x : both.y; };
    Codec::template levels<Operand>(word, of_tile(minus_zeros_[0]), of_tile(minus_zeros_[1]), levels);
  }

  __device__ void end_sum(int /*step*/, float (&scales)[4]) const {
    ptx::load_floats(scales, chunk_ + scales_offset_ + slot_ * slot_scale_bytes_, f32_scales_, f16_scales_);
  }

 private:
  using Pair = typename Operand::Pair;

  const Runs& groups_;
  bool f32_scales_;
  bool f16_scales_;
  bool has_zeros_;
  int slot_scale_bytes_;
  int scales_offset_;
  int zeros_offset_;

  ptx::SharedAddress chunk_;
  int index_;
  int slot_;
  Pair minus_zeros_[2];  // of the first and of the second row, each for both tiles
};

// For most other codecs. Each lane of a quad reads the groups of two steps.
template <class OfCodec, class OperandType, int SumSteps>
class AffineDequantizer {
 public:
  using Codec = OfCodec;
  using Codes = typename Codec::Codes;
  using Operand = OperandType;
  static constexpr int sum_steps = SumSteps;

  __device__ AffineDequantizer(const Weights& w, int expert, int strip, int lane, ptx::SharedAddress lookups)
      : layout_(w.layout),
        reader_(w, expert, strip * strip_rows + Layout::nibble_row(lane, 0), lane),
        lookups_(lookups, lane) {
    reader_.find_slots(0);
  }

  __device__ void begin_chunk(ptx::SharedAddress chunk, int index) {
    if (__builtin_expect(layout_.runs_drift, 0)) reader_.find_slots(index);
    reader_.read(false, chunk, lookups_, own_);
  }

  __device__ void begin_sum(int /*step*/) const {}

  __device__ void dequantize(int /*step*/, int /*tile*/, typename Codes::Word word, uint32_t (&levels)[4]) const {
    if constexpr (Codec::family == Family::table) {
      Codec::levels(word, lookups_, levels);
    } else {
      Codec::template levels<Operand>(word, levels);
    }
  }

  __device__ void end_sum(int step, float (&scales)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float own = own_[step % own_groups].scales[i];
      scales[i] = SumSteps == chunk_steps ? own : __shfl_sync(~0U, own, step / 2, 4);
    }
  }

  // Of the groups that this lane read.
  __device__ const auto& own() const { return own_; }

 private:
  static constexpr int own_groups = SumSteps == 1 ? 2 : 1;

  const Layout& layout_;
  AffineReader<Codec, 4> reader_;
  SharedLookups lookups_;
  Affines<4> own_[own_groups];
};

// For NVFP4. An E2M1 code times an E4M3 subscale has six significant bits, which both 16-bit types hold. So the
// subscale joins the multiplication that the code needs anyway, and only the row's scale is left for a chunk's sums.
template <class OperandType>
class Nvfp4Dequantizer {
 public:
  using Codec = FloatCodec<4>;
  using Codes = Codec::Codes;
  using Operand = OperandType;
  static constexpr int sum_steps = chunk_steps;

  __device__ Nvfp4Dequantizer(const Weights& w, int expert, int strip, int lane, ptx::SharedAddress lookups)
      : layout_(w.layout),
        reader_(w, expert, strip * strip_rows + Layout::nibble_row(lane, 0), lane),
        lookups_(lookups, lane) {
    reader_.find_slots(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) scales_[i] = reader_.row_scales()[i] * subscale_unit;
  }

  __device__ void begin_chunk(ptx::SharedAddress chunk, int index) {
    if (__builtin_expect(layout_.runs_drift, 0)) reader_.find_slots(index);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float subscales[4];
      reader_.read_subscales(chunk, lookups_, i, subscales);
#pragma unroll
      for (int t = 0; t < strip_tiles; ++t) {
        own_[i][t] = __hmul2(Operand::round(subscales[2 * t], subscales[2 * t + 1]),
                             Codec::multipliers<Operand>(1 / subscale_unit, 1 / subscale_unit));
      }
    }
  }

  __device__ void begin_sum(int /*step*/) const {}

  __device__ void dequantize(int step, int tile, Codes::Word word, uint32_t (&levels)[4]) const {
    Codec::multiply<Operand>(word, __shfl_sync(~0U, own_[step % 2][tile], step / 2, 4), levels);
  }

  __device__ void end_sum(int /*step*/, float (&scales)[4]) const { memcpy(scales, scales_, sizeof scales); }

 private:
  // In bf16 it keeps levels below 16, as the range of the sums needs. In f16 it keeps the smallest of them exact.
  static constexpr float subscale_unit = Operand::is_f16 ? 0.5F : 512;

  const Layout& layout_;
  AffineReader<Codec, 4> reader_;
  SharedLookups lookups_;
  float scales_[4];
  typename Operand::Pair own_[2][strip_tiles];  // the multipliers of this lane's two steps
};

template <class Codec, class Operand, int SumSteps>
using GemvDequantizer =
    std::conditional_t<has_plain_scales<Codec>, IntegerDequantizer<Codec, Operand, SumSteps>,
                       std::conditional_t<std::is_same_v<Codec, FloatCodec<4>> && SumSteps == chunk_steps,
                                          Nvfp4Dequantizer<Operand>, AffineDequantizer<Codec, Operand, SumSteps>>>;

}  // namespace nybble::impl::cuda
