// How the GEMM divides a product, and its shared memory. The planner and the kernel both work from this.
//
// M is cut into M blocks of `block_m` rows, and N into N blocks. One of each makes a CTA tile of y. The CTA's consumer
// warpgroups share the M block of x, and each takes 64 or 128 of the N block's weight rows, its warpgroup tile:
//
//                             M block 0    M block 1
//   N block 0   warpgroup 0   CTA tile 0   CTA tile 1     N blocks may differ by one warpgroup, so that the CTA tiles
//               warpgroup 1                               fill whole waves. The larger ones come first.
//   N block 1   warpgroup 0   CTA tile 2   CTA tile 3
//
// With `split_k` = 1 the CTAs are persistent: each takes one CTA tile after another. Otherwise several share one CTA
// tile, and take a K slice each. Only `split_k` has a say in the order of sums.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/layout/layout.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

inline constexpr int warpgroup_warps = 4;
inline constexpr int warpgroup_threads = warpgroup_warps * warp_lanes;

// What the tensor cores get for a token: a row of f16 or bf16, two bf16 rows for one of f32, or a row of E4M3.
enum class XKind { half, f32, fp8 };

// What is fixed when a kernel is compiled.
struct GemmShape {
  bool wgmma;  // or else mma.sync
  XKind x;
  int block_m;
  int warp_tiles;
  int commit_steps;            // dequantized together, and handed to the tensor cores together
  int max_warpgroups;          // beside the producer
  int registers;               // of a thread, at launch
  int producer_registers = 0;  // if not 0, the producer keeps so many and gives the rest to the consumers
  int width_step = 0;          // for sorted products: wgmma is narrowed in such steps to the rows that a batch has

  constexpr bool f32_x() const { return x == XKind::f32; }
  constexpr bool fp8() const { return x == XKind::fp8; }
  constexpr int x_column_bytes() const { return fp8() ? 1 : 2; }

  // Each kind's code slows the other's, which matters only in the fastest shapes.
  constexpr bool takes_dense() const { return width_step == 0; }
  constexpr bool takes_sorted() const { return width_step != 0 || !wgmma || f32_x(); }

  constexpr int warpgroup_strips() const { return warpgroup_warps * warp_tiles / strip_tiles; }
  constexpr int block_tokens() const { return f32_x() ? block_m / 2 : block_m; }

  constexpr int least_width(int code_bits) const {
    return width_step != 0 && code_bits == 4 ? std::min(block_m / 2, 32) : block_m;
  }

  // Wide codes have only the shapes that matter most, to keep the build short.
  constexpr bool takes_wide_codes() const {
    if (fp8()) return !wgmma || block_m == (takes_sorted() ? 128 : 256);
    return f32_x() || (wgmma ? std::has_single_bit<unsigned>(block_m) : block_m == 32 || warp_tiles == 2);
  }

  // Whether it lets the next kernel start at its own start, and not near its end. CTAs with narrow M blocks wait for
  // memory, which the next kernel's first copies would take from them.
  constexpr bool triggers_pdl_early() const { return block_m > 32; }
};

// wgmma takes as long for rows of x that do not exist, so its M blocks come in fine steps.
// With mma.sync every warp loads all of the M block for itself, which takes two tiles to pay for.
// clang-format off
inline constexpr std::array<GemmShape, 28> gemm_shapes{{
    {true, XKind::half, 32, 1, 4, 4, 80},
    {true, XKind::half, 48, 1, 2, 4, 80},
    {true, XKind::half, 64, 1, 2, 4, 80, 48},
    {true, XKind::half, 80, 1, 1, 4, 80, 48},
    {true, XKind::half, 96, 1, 2, 4, 96, 32},
    {true, XKind::half, 112, 1, 1, 4, 96, 32},
    {true, XKind::half, 128, 1, 1, 4, 96, 32},
    {true, XKind::half, 144, 1, 2, 3, 128, 32},
    {true, XKind::half, 160, 1, 2, 3, 128, 32},
    {true, XKind::half, 192, 1, 2, 3, 128, 32},
    {true, XKind::half, 208, 1, 4, 2, 168, 40},
    {true, XKind::half, 224, 1, 4, 2, 168, 40},
    {true, XKind::half, 256, 1, 4, 2, 168, 40},
    {true, XKind::f32, 64, 1, 2, 3, 128},
    {false, XKind::half, 16, 1, 1, 4, 80},
    {false, XKind::half, 32, 1, 1, 4, 80},
    {false, XKind::half, 64, 1, 1, 3, 128},
    {false, XKind::half, 64, 2, 1, 2, 168},
    {false, XKind::f32, 32, 1, 1, 2, 168},
    {true, XKind::half, 32, 1, 4, 4, 80, 0, 16},
    {true, XKind::half, 64, 1, 2, 4, 80, 48, 16},
    {true, XKind::half, 128, 1, 1, 4, 96, 32, 32},
    {true, XKind::fp8, 128, 1, 4, 3, 128, 32},
    {true, XKind::fp8, 144, 1, 2, 3, 128, 32},
    {true, XKind::fp8, 192, 1, 4, 2, 168, 24},
    {true, XKind::fp8, 256, 1, 2, 2, 168, 24},
    {false, XKind::fp8, 64, 1, 2, 2, 168},
    {true, XKind::fp8, 128, 1, 2, 3, 128, 56, 32},
}};
// clang-format on

// Whether the kernel for groups that end only with chunks serves a matrix. Only codecs with nothing but a scale
// and a zero point have one.
constexpr bool is_one_group(const Layout& layout) {
  const Family family = layout.codec_family();
  return (family == Family::zero_point || family == Family::floats) && layout.code_bits != 6 && !layout.is_float4() &&
         layout.groups.slots == 1;
}

// Where the sums of K slices are added up: see gemm/split_k.cuh for the first, and gemm/slices.cuh for the others.
enum class Reduction { none, cluster, scratch, in_turn };

struct GemmPlan {
  // The CTAs that share a CTA tile.
  constexpr int ranks() const { return reduction == Reduction::in_turn ? 1 : split_k; }

  int block_m = 0;
  int warp_tiles = 0;
  int warpgroups = 0;
  int n_blocks = 0;
  int split_k = 0;      // at most the chunks in K
  int ctas_per_sm = 0;  // CTAs that an SM has room for, of this call or the next
  int stages = 0;
  int fp8 = 0;            // 1: x is first rounded into scratch
  int prepare_x = 0;      // 1: an x that cannot be copied is first gathered into scratch
  bool gather_x = false;  // or else in every CTA
  bool spreads = false;   // one CTA on each SM: see common/spread.cuh
  Reduction reduction = Reduction::none;
  int shape = 0;         // in gemm_shapes
  int shared_bytes = 0;  // may be more than is used, to hold the number of CTAs on an SM
};

// A number cut into parts that differ by one at most.
struct EvenParts {
  constexpr EvenParts(int total, int parts) : smallest(total / parts), larger_parts(total % parts) {}

  constexpr int first(int part) const { return part * smallest + std::min(part, larger_parts); }
  constexpr int size(int part) const { return smallest + (part < larger_parts ? 1 : 0); }
  constexpr int size_from(int first) const { return smallest + (first < larger_parts * (smallest + 1) ? 1 : 0); }

  int smallest;
  int larger_parts;
};

// Shared memory holds the pipeline's stages, then the barriers and any lookups. A stage is one chunk of K:
//
//   x         [half][row][64 columns], or in FP8 [row][128 columns] and then the rows' scales
//   weights   [strip of the N block]
//
// x has the 128-byte swizzle: the 16-byte units of row i change places by XOR with i % 8. TMA writes that and wgmma
// reads it, and ldmatrix then meets no bank twice.
//
// At the end, the sums that a CTA is sent by its cluster take the pipeline's place. One that takes the slices in
// turn keeps its totals after the stages.
struct GemmGeometry {
  static constexpr int half_columns = chunk_columns / 2;
  static constexpr int x_pitch = half_columns * 2;
  static constexpr int swizzle_bytes = operand_rows * x_pitch;

  // CTA tiles run through all the N blocks for this many rows of x before they go on, so that both stay in L2.
  static constexpr int raster_group_rows = 2048;

  constexpr GemmGeometry(const Layout& layout, int64_t tokens, const GemmPlan& plan)
      : GemmGeometry(layout, tokens, plan, gemm_shapes[plan.shape]) {}

  // Scales are copied in whole units of four, so some may come before the first row's.
  static constexpr int x_bytes(const GemmShape& shape) {
    return shape.fp8() ? shape.block_m * (x_pitch + 4) + copy_bytes : 2 * shape.block_m * x_pitch;
  }

  // Of all that follows the stages and any totals. A sorted product gives row scales a sink of their own, at the end.
  static constexpr int fixed_bytes(const Layout& layout, const GemmShape& shape) {
    return barrier_bytes + lookup_bytes(layout) + (shape.takes_sorted() && layout.has_row_scales ? sink_bytes : 0);
  }

  static constexpr int totals_bytes(const GemmPlan& plan) {
    return plan.reduction == Reduction::in_turn ? plan.block_m / operand_rows * x_tile_bytes(plan) : 0;
  }

  int64_t strip_bytes;
  EvenParts n_block_parts;
  EvenParts slice_chunks;
  EvenParts rank_chunks;  // the same, unless one CTA takes all slices
  int m_blocks;
  int block_tokens;  // evened out, because TMA fills rows past M with zeros more slowly than it fetches real ones
  int cta_tiles;
  int owned_x_tiles;  // of eight rows of x, that each CTA of a cluster finishes
  int weights_offset;
  int stage_bytes;
  int totals_offset;
  int barriers_offset;
  int lookups_offset;
  int used_bytes;

 private:
  // Of a CTA's sums for one x tile.
  static constexpr int x_tile_bytes(const GemmPlan& plan) {
    return plan.warp_tiles * plan.warpgroups * warpgroup_threads * 4 * int{sizeof(float)};
  }
  static constexpr int received_bytes(const GemmPlan& plan, int owned_x_tiles) {
    return plan.reduction == Reduction::cluster ? plan.split_k * owned_x_tiles * x_tile_bytes(plan) : 0;
  }

  constexpr GemmGeometry(const Layout& layout, int64_t tokens, const GemmPlan& plan, const GemmShape& shape)
      : strip_bytes(layout.strip_bytes()),
        n_block_parts(ceil_div(layout.strips, shape.warpgroup_strips()), plan.n_blocks),
        slice_chunks(layout.chunks, plan.split_k),
        rank_chunks(layout.chunks, plan.ranks()),
        m_blocks(static_cast<int>(ceil_div<int64_t>(tokens, shape.block_tokens()))),
        // In scratch, sums lie in pairs of tokens.
        block_tokens(round_up(static_cast<int>(ceil_div<int64_t>(tokens, m_blocks)),
                              plan.reduction == Reduction::scratch ? 2 : 1)),
        cta_tiles(m_blocks * plan.n_blocks),
        owned_x_tiles(ceil_div(shape.block_m / operand_rows, plan.split_k)),
        weights_offset(x_bytes(shape)),
        stage_bytes(
            round_up(weights_offset + plan.warpgroups * shape.warpgroup_strips() * layout.chunk_bytes, swizzle_bytes)),
        totals_offset(plan.stages * stage_bytes),
        barriers_offset(std::max(totals_offset + totals_bytes(plan), received_bytes(plan, owned_x_tiles))),
        lookups_offset(barriers_offset + barrier_bytes),
        used_bytes(barriers_offset + fixed_bytes(layout, shape)) {}
};

}  // namespace nybble::impl::cuda
