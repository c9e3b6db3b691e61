// The scales and offsets of a chunk, of any type and with any subscales. `affine_of` in core/format.hpp defines them.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/dequant/lookup.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace nybble::impl::cuda {

// To the bit, from global memory. `row` counts from the first of the matrix.
__device__ inline Affine load_affine(const Weights& w, const std::byte* bytes, int chunk, int step, int row) {
  const Layout& layout = w.layout;
  const auto index_in = [&](const Runs& runs) { return Layout::group_index(runs.slot(chunk, step), row % strip_rows); };
  const auto coarse = [&](Plane plane) {
    return layout.has_row_scales
               ? load_element(layout.scale_type, w.blob + layout.row_scales_offset(), row)
               : load_element(layout.scale_type, bytes + layout.plane_offsets[plane], index_in(layout.spans));
  };
  const auto fine = [&](Plane plane) {
    return lookups_of(w).subscales[static_cast<uint8_t>(bytes[layout.plane_offsets[plane] + index_in(layout.groups)])];
  };
  return affine_of(layout, layout.has_subscales, coarse, fine);
}

// The scales are those of levels below 16: see level_unit_of, and Lookups::levels.
template <int Rows>
struct Affines {
  __device__ auto& plane(int which) { return which == scale_plane ? scales : offsets; }

  float scales[Rows];
  float offsets[Rows];
};

// The same for the tensor-core kernels, from shared memory. The types and the subscales are run-time choices. That is
// cheap because the four lanes that share rows each read the groups of other steps, once a chunk, and hand them round.
//
// Rows is 2 for a lane's share of a tile, and 4 for that of a strip. Lane i of a quad reads for steps 2i and 2i + 1.
template <class Codec, int Rows>
class AffineReader {
 public:
  // `row` is the first of them, and may lie past the matrix.
  __device__ AffineReader(const Weights& w, int expert, unsigned row, unsigned lane)
      : layout_(w.layout), lane_(lane), indices_(Layout::group_index(0, row % strip_rows) * 0x01010101) {
    if constexpr (family == Family::table || is_float4) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        row_factors_[i] = is_float4 ? level_unit_of(family, bits) : lookups_of(w).level_unit;
        if (!has_row_scales()) continue;
        const unsigned own_row = min(row + i / 2 * tile_rows + i % 2, layout_.rows - 1U);
        const float scale = load_element(layout_.scale_type, w.blob_of(expert) + layout_.row_scales_offset(), own_row);
        row_factors_[i] *= layout_.scales_divide ? ptx::reciprocal(scale) : scale;
      }
    }
  }

  __device__ void find_slots(int chunk) {
    indices_ &= (strip_rows - 1) * 0x01010101;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = lane_ % 4 * 2 + i;
      indices_ += layout_.groups.slot(chunk, step) * strip_rows << 8 * i;
      if constexpr (!is_plain && !is_float4) indices_ += layout_.spans.slot(chunk, step) * strip_rows << 8 * (2 + i);
    }
  }

  // Among the values of a plane that has one for each group.
  __device__ int group_index(int i) const { return indices_ >> 8 * i & 0xff; }

  // Where a row has one scale: that, and the subscales by themselves.
  __device__ const auto& row_scales() const { return row_factors_; }
  __device__ void read_subscales(ptx::SharedAddress chunk, const SharedLookups& lookups, int i,
                                 float (&values)[Rows]) const {
    const uint32_t bytes = subscale_bytes(true, chunk, i, 0);
#pragma unroll
    for (int row = 0; row < Rows; ++row) values[row] = lookups.subscale(bytes, row);
  }

  // For the first of the lane's steps, or for both. The loads of all come before any arithmetic.
  template <int Steps>
  __device__ void read(bool regular, ptx::SharedAddress chunk, const SharedLookups& lookups,
                       Affines<Rows> (&affines)[Steps]) const {
    uint32_t subscales[Steps][planes] = {};
    const bool has_subscales = is_float4 || (!is_plain && layout_.has_subscales);
    if constexpr (!is_plain) {
      for_each<Steps>([&](int i, int plane) { subscales[i][plane] = subscale_bytes(has_subscales, chunk, i, plane); });
    }
    const auto each_value = [&](const auto& change) {
      for_each<Steps>([&](int i, int plane) {
#pragma unroll
        for (int row = 0; row < Rows; ++row) change(affines[i].plane(plane)[row], i, plane, row);
      });
    };

    if (has_row_scales()) {
      each_value([&](float& value, int, int, int row) { value = row_factors_[row]; });
    } else {
      for_each<Steps>([&](int i, int plane) {
        const int byte = is_plain ? i : 2 + i;
        const ptx::SharedAddress first =
            chunk + (plane == 0 ? chunk_code_bytes(bits) : layout_.plane_offsets[offset_plane]);
        load_values(affines[i].plane(plane), __dp4a(indices_, layout_.scale_pair.scale_bytes << 8 * byte, first));
      });
      if (!is_plain && !regular && __builtin_expect(layout_.scales_divide, 0)) {
        each_value([](float& value, int, int, int) { value = ptx::reciprocal(value); });
      }
      if constexpr (family == Family::table)
        each_value([&](float& value, int, int, int row) { value *= row_factors_[row]; });
    }

    if (has_subscales) {
      each_value([&](float& value, int i, int plane, int row) {
        value = __fmul_rn(value, lookups.subscale(subscales[i][plane], row));
      });
    } else if (family == Family::offset && layout_.float_zeros) {
      each_value([&](float& value, int i, int plane, int row) {
        if (plane == offset_plane) value = __fmul_rn(value, -affines[i].scales[row]);
      });
    }

    if constexpr (bits > 4) {
#pragma unroll
      for (int i = 0; i < Steps; ++i) {
        if (family == Family::offset && layout_.family == Family::zero_point) offsets_of_zeros(chunk, i, affines[i]);
#pragma unroll
        for (float& scale : affines[i].scales) scale *= level_unit_of(family, bits);
      }
    }
  }

 private:
  static constexpr Family family = Codec::family;
  static constexpr int bits = Codec::Codes::bits;
  static constexpr bool is_plain = has_plain_scales<Codec>;
  static constexpr bool is_float4 = family == Family::floats && bits == 4;
  static constexpr int planes = family == Family::offset ? 2 : 1;

  __device__ bool has_row_scales() const { return is_float4 || (family == Family::table && layout_.has_row_scales); }

  __device__ void load_values(float (&values)[Rows], ptx::SharedAddress from) const {
    const ScalePair& pair = layout_.scale_pair;
    if constexpr (Rows == 4) {
      ptx::load_floats(values, from, layout_.scale_type == DType::f32, layout_.scale_type == DType::f16);
    } else {
      const uint32_t first = ptx::load_word(from);
      values[1] = __uint_as_float(ptx::load_word(from + pair.second_word) & pair.second_mask);
      values[0] = __uint_as_float(first * pair.first_factor);
      ptx::widen_f16_if(pair.are_f16 != 0, first, values);
    }
  }

  __device__ uint32_t subscale_bytes(bool exist, ptx::SharedAddress chunk, int i, int plane) const {
    const ptx::SharedAddress from =
        __dp4a(indices_, 1U << 8 * i, chunk + layout_.plane_offsets[subscale_plane + plane]);
    return Rows == 4 ? ptx::load_word_or(exist, from, 0) : ptx::load_half_word_or(exist, from, 0);
  }

  __device__ void offsets_of_zeros(ptx::SharedAddress chunk, int i, Affines<Rows>& rows) const {
    constexpr uint32_t middles = 0x01010101U << (bits - 1);
    const ptx::SharedAddress from = chunk + layout_.zeros_offset + group_index(i);
    const uint32_t zeros = Rows == 4 ? ptx::load_word_or(layout_.has_zeros, from, middles)
                                     : ptx::load_half_word_or(layout_.has_zeros, from, middles);
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      // The byte becomes the end of a float's mantissa, since converting is slow.
      const float minus_zero = 0x1p23F - __uint_as_float(__byte_perm(zeros, 0x4b000000, 0x7440 + row));
      rows.offsets[row] = __fmul_rn(minus_zero, rows.scales[row]);
    }
  }

  template <int Steps, class Visit>
  __device__ static void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < Steps * planes; ++i) visit(i / planes, i % planes);
  }

  const Layout& layout_;
  unsigned lane_;
  uint32_t indices_;  // a byte each for the groups of the two steps, and then for their spans
  float row_factors_[Rows];
};

}  // namespace nybble::impl::cuda
