// Format::affine for a tile, as floats for each block. The tile loop then needs to know no type of scale, and a batch
// pays for the conversion once.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

// A weight is scale * level + centre, where the level of an integer code is code - 8. That serves zero points too.
struct alignas(64) BlockScales {
  float scales[tile_rows];
  float centres[tile_rows];
};

// NOLINTBEGIN(bugprone-branch-clone): it takes all loops under a pragma for the same
template <class Isa>
class ScaleReader {
 public:
  ScaleReader(const Job& job, int64_t tile)
      : format_(job.format),
        layout_(job.layout),
        level_unit_(job.levels.unit),
        groups_(reinterpret_cast<const uint8_t*>(job.blob) + job.layout.groups_offset(tile)) {}

  [[gnu::always_inline]] void read_next(BlockScales& block, const BlockScales& previous) {
    if (blocks_left_ == 0) {
      blocks_left_ = layout_.group_blocks;
      read_group(block);
      ++group_;
    } else {
      block = previous;
    }
    --blocks_left_;
  }

 private:
  using Values = float[tile_rows];

  [[gnu::always_inline]] void read_group(BlockScales& out) {
    const bool has_offsets = format_.family == Family::offset;
    if (!format_.has_subscales()) {
      read_plane(scale_plane, group_, out.scales);
      if (has_offsets) read_plane(offset_plane, group_, out.centres);
    } else {
      if (groups_left_ == 0) read_span();
      --groups_left_;
      refine(subscale_plane, shared_.scales, out.scales);
      if (has_offsets) refine(suboffset_plane, shared_.centres, out.centres);
    }

    if (format_.family == Family::table) {
#pragma omp simd
      for (float& scale : out.scales) scale *= level_unit_;
    } else if (format_.has_zeros) {
      const uint8_t* zeros = fetch(layout_.zeros_offset + group_ * zero_bytes, zero_bytes);
#pragma omp simd
      for (int i = 0; i < zero_bytes; ++i) {
        out.centres[i] = static_cast<float>(8 - (zeros[i] & 15)) * out.scales[i];
        out.centres[i + zero_bytes] = static_cast<float>(8 - (zeros[i] >> 4)) * out.scales[i + zero_bytes];
      }
    } else if (format_.float_zeros) {
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) out.centres[i] = (8 - out.centres[i]) * out.scales[i];
    } else if (has_offsets) {
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) out.centres[i] += 8 * out.scales[i];
    }
  }

  void read_span() {
    read_plane(scale_plane, span_, shared_.scales);
    if (format_.family == Family::offset) read_plane(offset_plane, span_, shared_.centres);
    if (format_.scales_divide) {
      for (float& value : shared_.scales) value = 1 / value;
      for (float& value : shared_.centres) value = 1 / value;
    }
    groups_left_ = format_.scale_span;
    ++span_;
  }

  [[gnu::always_inline]] void read_plane(Plane plane, int64_t index, Values& out) const {
    const int bytes = tile_rows * size_of(format_.scale_type);
    to_floats<Isa, tile_rows>(format_.scale_type, fetch(layout_.plane_offsets[plane] + index * bytes, bytes), out);
  }

  [[gnu::always_inline]] void refine(Plane plane, const Values& shared, Values& out) const {
    const uint8_t* bytes = fetch(layout_.plane_offsets[plane] + group_ * tile_rows, tile_rows);
    if (format_.subscale == Subscale::i8) {
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) out[i] = shared[i] * static_cast<float>(static_cast<int8_t>(bytes[i]));
    } else if (format_.subscale == Subscale::e8m0) {
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) out[i] = shared[i] * e8m0_to_float(bytes[i]);
    } else {
      alignas(64) uint16_t halves[tile_rows];
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) halves[i] = e4m3_as_small_f16(bytes[i]);
      to_floats<Isa, tile_rows>(DType::f16, halves, out);
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) out[i] = shared[i] * (out[i] * e4m3_per_f16);
    }
  }

  // Also asks for the same bytes of the next tile.
  [[gnu::always_inline]] const uint8_t* fetch(int64_t offset, int bytes) const {
    const uintptr_t next = reinterpret_cast<uintptr_t>(groups_ + offset) + layout_.group_bytes;
    prefetch(next);
    if (bytes > cache_line) prefetch(next + cache_line);
    return groups_ + offset;
  }

  const Format& format_;
  const Layout& layout_;
  float level_unit_;
  const uint8_t* groups_;
  int64_t group_ = 0;
  int64_t span_ = 0;
  int64_t blocks_left_ = 0;  // in the group
  int64_t groups_left_ = 0;  // in the span
  BlockScales shared_ = {};
};
// NOLINTEND(bugprone-branch-clone)

}  // namespace nybble::impl::cpu
