// How the GEMM kernel divides a product, and its shared memory. The planner and the kernel both work from this.
//
// A warpgroup, four warps, multiplies a panel of weight rows by a slab of x rows. A block has a warpgroup for each
// panel of a band, and they share the slab. A band and a slab make a patch of y:
//
//                      slab 0    slab 1
//   band 0   panel 0   patch 0   patch 1       Bands may differ by a panel, so that the patches fill whole waves.
//            panel 1                           The larger ones come first.
//   band 1   panel 2   patch 2   patch 3
//
// With `split` = 1, blocks stay on their multiprocessors and take patch after patch. Otherwise a cluster takes one
// patch and cuts its K. Only `split` has a say in the order of sums.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layout/layout.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

inline constexpr int warpgroup_warps = 4;
inline constexpr int warpgroup_threads = warpgroup_warps * warp_lanes;

// What is fixed when a kernel is compiled.
struct GemmShape {
  bool wgmma;  // or else mma.sync
  bool f32_x;
  int slab_rows;
  int warp_tiles;
  int batch_steps;           // decoded together, and handed to the tensor cores together
  int max_warpgroups;        // beside the one that copies
  int registers;             // of a thread, at launch
  int copier_registers = 0;  // if not 0, the copier keeps so many and gives the rest to the multipliers

  constexpr int panel_strips() const { return warpgroup_warps * warp_tiles / strip_tiles; }
  constexpr int slab_tokens() const { return f32_x ? slab_rows / 2 : slab_rows; }

  // At its own start, and not near its end. Blocks with narrow slabs wait for memory, which the next kernel's first
  // copies would take from them.
  constexpr bool admits_next_early() const { return slab_rows > 32; }
};

// With mma.sync every warp loads all of the slab for itself, which takes two tiles to pay for.
inline constexpr std::array<GemmShape, 11> gemm_shapes{{
    {true, false, 32, 1, 4, 4, 80},
    {true, false, 64, 1, 2, 4, 80, 48},
    {true, false, 128, 1, 1, 4, 96, 32},
    {true, false, 192, 1, 2, 3, 128, 32},
    {true, false, 256, 1, 4, 2, 168, 40},
    {true, true, 64, 1, 2, 3, 128},
    {false, false, 16, 1, 1, 4, 80},
    {false, false, 32, 1, 1, 4, 80},
    {false, false, 64, 1, 1, 3, 128},
    {false, false, 64, 2, 1, 2, 168},
    {false, true, 32, 1, 1, 2, 168},
}};

// Whether the kernel for groups that end only with chunks serves a matrix. Only integer zero points have one.
constexpr bool is_one_group(const Layout& layout) {
  return layout.family == Family::zero_point && layout.groups.slots == 1;
}

struct GemmPlan {
  int slab_rows = 0;
  int warp_tiles = 0;
  int warpgroups = 0;
  int bands = 0;
  int split = 0;      // at most the chunks in K
  int residents = 0;  // blocks that a multiprocessor has room for, of this call or the next
  int stages = 0;
  int prepare_x = 0;      // 1: an x that cannot be copied is first gathered into scratch
  bool gather_x = false;  // or else in every block
  int shape = 0;          // in gemm_shapes
  int shared_bytes = 0;   // may be more than is used, to hold the number of blocks on a multiprocessor
};

// A number cut into parts that differ by one at most.
struct EvenParts {
  constexpr EvenParts(int total, int parts) : smallest(total / parts), larger_parts(total % parts) {}

  constexpr int first(int part) const { return part * smallest + std::min(part, larger_parts); }
  constexpr int size(int part) const { return smallest + (part < larger_parts ? 1 : 0); }

  int smallest;
  int larger_parts;
};

// Shared memory holds a ring of stages, then the barriers and any lookups. A stage is one chunk of K:
//
//   x         [half][row][64 columns]   the 16-byte units of row i change places by XOR with i % 8, as bulk tensor
//   weights   [strip of the band]       copies write them and wgmma reads them; ldmatrix then meets no bank twice
//
// At the end, the sums that a block is sent by its cluster take the ring's place.
struct GemmGeometry {
  static constexpr int half_columns = chunk_columns / 2;
  static constexpr int x_pitch = half_columns * 2;
  static constexpr int swizzle_bytes = operand_rows * x_pitch;

  // Patches run through all the bands for this many rows of x before they go on, so that both stay in L2.
  static constexpr int section_rows = 1024;

  constexpr GemmGeometry(const Layout& layout, int64_t tokens, const GemmPlan& plan)
      : GemmGeometry(layout, tokens, plan, gemm_shapes[plan.shape]) {}

  int64_t strip_bytes;
  EvenParts band_panels;
  EvenParts rank_chunks;
  int slabs;
  int slab_tokens;  // evened out, because a tensor copy is slower at making up rows past M than at fetching real ones
  int patches;
  int owned_pieces;  // of eight rows of x, that each block of a cluster finishes
  int weights_offset;
  int stage_bytes;
  int barriers_offset;
  int lookups_offset;
  int used_bytes;

 private:
  // See gemm/split_k.cuh.
  static constexpr int received_bytes(const GemmPlan& plan, int owned_pieces) {
    const int piece_bytes = plan.warp_tiles * plan.warpgroups * warpgroup_threads * 4 * int{sizeof(float)};
    return plan.split == 1 ? 0 : plan.split * owned_pieces * piece_bytes;
  }

  constexpr GemmGeometry(const Layout& layout, int64_t tokens, const GemmPlan& plan, const GemmShape& shape)
      : strip_bytes(layout.strip_bytes()),
        band_panels(ceil_div(layout.strips, shape.panel_strips()), plan.bands),
        rank_chunks(layout.chunks, plan.split),
        slabs(static_cast<int>(ceil_div<int64_t>(tokens, shape.slab_tokens()))),
        slab_tokens(static_cast<int>(ceil_div<int64_t>(tokens, slabs))),
        patches(slabs * plan.bands),
        owned_pieces(ceil_div(shape.slab_rows / operand_rows, plan.split)),
        weights_offset(2 * shape.slab_rows * x_pitch),
        stage_bytes(
            round_up(weights_offset + plan.warpgroups * shape.panel_strips() * layout.chunk_bytes, swizzle_bytes)),
        barriers_offset(std::max(plan.stages * stage_bytes, received_bytes(plan, owned_pieces))),
        lookups_offset(barriers_offset + barrier_bytes),
        used_bytes(lookups_offset + lookup_bytes(layout)) {}
};

}  // namespace nybble::impl::cuda
