// Format::affine for a tile, as floats for each block. The tile loop then needs to know no type of scale, and a batch
// pays for the conversion once.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

// A weight is scale * level + centre, where integer levels count from the middle code. That serves zero points too.
struct alignas(64) BlockScales {
  float scales[tile_rows];
  float centres[tile_rows];
};

// NOLINTBEGIN(bugprone-branch-clone): it takes all loops under a pragma for the same
template <class Isa, bool HasCentres>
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
      std::memcpy(&block, &previous, HasCentres ? sizeof block : sizeof block.scales);
    }
    --blocks_left_;
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int vectors = tile_rows / Isa::lanes;
  // In registers. Left to itself the compiler stores what it makes of bytes in half vectors, and a load that spans two
  // stores has to wait for both to reach the cache.
  using Values = Floats[vectors];

  [[gnu::always_inline]] void read_group(BlockScales& out) {
    const bool has_offsets = HasCentres && format_.family == Family::offset;
    Values scales;
    Values centres = {};
    if (!format_.has_subscales()) {
      read_plane(scale_plane, group_, scales);
      if (has_offsets) read_plane(offset_plane, group_, centres);
    } else {
      if (groups_left_ == 0) read_span();
      --groups_left_;
      refine(subscale_plane, shared_scales_, scales);
      if (has_offsets) refine(suboffset_plane, shared_offsets_, centres);
    }

    if constexpr (HasCentres) {
      const float middle = 8 * level_unit_;
      if (!has_offsets) read_zeros(centres);
      if (!has_offsets || format_.float_zeros) {
        NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) centres[v] = (middle - centres[v]) * scales[v];
      } else {
        NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) centres[v] += middle * scales[v];
      }
    }

    NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) {
      store_vector(out.scales + v * Isa::lanes, scales[v] * level_unit_);
      if constexpr (HasCentres) store_vector(out.centres + v * Isa::lanes, centres[v]);
    }
  }

  [[gnu::always_inline]] void read_zeros(Values& out) const {
    constexpr int half = tile_rows / 2;
    const uint8_t* zeros = fetch(layout_.zeros_offset + group_ * layout_.zero_bytes, half);
    NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) {
      const int row = v * Isa::lanes;
      const Ints zero = format_.is_wide() ? Isa::from_bytes(zeros + row) & 0xff
                                          : Isa::from_bytes(zeros + row % half) >> row / half * 4 & 15;
      out[v] = __builtin_convertvector(zero, Floats);
    }
  }

  [[gnu::always_inline]] void read_span() {
    read_plane(scale_plane, span_, shared_scales_);
    if (format_.family == Family::offset) read_plane(offset_plane, span_, shared_offsets_);
    if (format_.scales_divide) {
      for (Floats& values : shared_scales_) values = 1 / values;
      for (Floats& values : shared_offsets_) values = 1 / values;
    }
    groups_left_ = format_.scale_span;
    ++span_;
  }

  [[gnu::always_inline]] void read_plane(Plane plane, int64_t index, Values& out) const {
    const int bytes = tile_rows * size_of(format_.scale_type);
    const uint8_t* from = fetch(layout_.plane_offsets[plane] + index * bytes, bytes);
    alignas(64) float values[tile_rows];
    to_floats<Isa, tile_rows>(format_.scale_type, from, values);
    NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) out[v] = load_vector<Floats>(values + v * Isa::lanes);
  }

  [[gnu::always_inline]] void refine(Plane plane, const Values& shared, Values& out) const {
    const uint8_t* bytes = fetch(layout_.plane_offsets[plane] + group_ * tile_rows, tile_rows);
    if (format_.subscale == Subscale::int8) {
      NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) {
        out[v] = shared[v] * __builtin_convertvector(Isa::from_bytes(bytes + v * Isa::lanes), Floats);
      }
    } else if (format_.subscale == Subscale::e8m0) {
      NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) {
        const Ints exponents = Isa::from_bytes(bytes + v * Isa::lanes) & 0xff;
        out[v] = shared[v] * Floats(exponents == 0 ? broadcast<Ints>(1 << 22) : exponents << 23);
      }
    } else {
      alignas(64) uint16_t halves[tile_rows];
#pragma omp simd
      for (int i = 0; i < tile_rows; ++i) halves[i] = e4m3_as_small_f16(bytes[i]);
      NYBBLE_UNROLLED for (int v = 0; v < vectors; ++v) {
        out[v] = shared[v] * (Isa::from_f16(halves + v * Isa::lanes) * e4m3_per_f16);
      }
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
  Values shared_scales_ = {};
  Values shared_offsets_ = {};
};
// NOLINTEND(bugprone-branch-clone)

}  // namespace nybble::impl::cpu
