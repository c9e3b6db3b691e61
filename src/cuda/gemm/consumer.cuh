// The consumer warps of the GEMM: one main loop, over either kind of tensor-core instruction.
//
// Weights are the operand that comes from registers, where they were dequantized, and the M block of x is the one from
// shared memory. So the accumulators hold y transposed. For 16-bit x they run on through all of K untouched. For f32 x
// each group's sums are scaled and added to the totals, as in the GEMV; so are its sums of x, for an offset.
// For FP8 x, two steps are rounded into one operand, and fp8_sums.cuh takes over the sums.
#pragma once

#include "cuda/gemm/dequantizer.cuh"
#include "cuda/ptx/fp8.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nybble::impl::cuda {

// It multiplies the first Width rows of the M block.
template <class Form, int Width>
class GemmConsumer {
 public:
  using Sums = typename Form::Sums;

  __device__ GemmConsumer(const GemmCall& call, const CtaTile<Form>& cta_tile, Place place,
                          const RowFactors<Form> (&factors)[Form::tiles], ptx::SharedAddress shared)
      : call_(call),
        chunk_offset_(ptx::pinned(call.geometry.weights_offset +
                                  place.warp() * Form::tiles / strip_tiles * call.w.layout.chunk_bytes)),
        words_offset_(Codes::word_offset(place.warp() * Form::tiles % strip_tiles, 0, place.lane())),
        lane_(place.lane()),
        lookups_(shared + call.geometry.lookups_offset, lane_),
        dequantizers_(make_dequantizers(cta_tile, place, factors, std::make_index_sequence<Form::tiles>())) {}

  // Gives the sums of a K slice. For FP8 x, it leaves its last stage for the caller to give back.
  __device__ void run(int first, int end, Pipeline& pipeline, Sums& totals) {
    if (!restarts_sums) memset(totals, 0, sizeof totals);
    Sums group_sums = {};
    __builtin_assume(first < end);  // a path around the loop would make ptxas wait for every wgmma
    // The one in whose first half K ends, if the slice has it.
    const int half_chunk = (call_.w.layout.columns + GemmGeometry::half_columns - 1) / chunk_columns;
    ptx::Barrier in_use{0};  // the stage that wgmma may still be reading
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, pipeline.advance()) {
      pipeline.wait_until_full();
      const ptx::SharedAddress weights = pipeline.stage() + chunk_offset_;
      Words words;
#pragma unroll
      for (int step = 0; step < chunk_steps; step += commit_steps) {
        if (checks_halfway && step == 4 && chunk == half_chunk) break;
        Operands operands;
        const bool regular = call_.w.layout.has_regular_groups;
        if (!branches_once) {
          dequantize(regular, weights, chunk, step, words, operands);
        } else if (regular) {
          dequantize(true, weights, chunk, step, words, operands);
        } else {
          dequantize(false, weights, chunk, step, words, operands);
        }

        if constexpr (Form::f32_x) {
          multiply(pipeline.stage(), step, operands, group_sums, step % sum_steps == 0);
          if ((step + commit_steps) % sum_steps == 0) {
            add_to_totals(dequantizers_[0].group().scales, group_sums, totals);
          }
          if constexpr (Form::family == Family::offset) {
            for (uint32_t& operand : operands[0][0]) operand = Operand::ones;
            multiply(pipeline.stage(), step, operands, group_sums, true);
            add_to_totals(dequantizers_[0].group().centres, group_sums, totals);
          }
        } else {
          multiply(pipeline.stage(), step, operands, totals, restarts_sums && step == 0 && chunk == first);
        }
        if (releases_late && step == 0 && chunk > first) in_use.arrive();
      }
      in_use = pipeline.empty();
      if (is_narrowed) wait_for(totals);
      if (!releases_late) in_use.arrive();
    }
    if (releases_late) {
      wait_for(totals);
      if (!Form::fp8) in_use.arrive();
    }
  }

 private:
  using Codes = typename Form::Codes;
  using Operand = typename Form::Operand;
  using Dequantizers = std::array<GemmDequantizer<Form>, Form::tiles>;

  static constexpr bool is_narrowed = Width < Form::block_m;

  // For f32 x, how many steps share a scale.
  static constexpr int sum_steps = Form::one_group ? chunk_steps : 1;

  // A commit group of wgmma is dequantized while the one before it runs, so it takes twice its registers.
  // Wide codes take more too, which a narrow M block does not have to spare.
  static constexpr bool is_tight =
      Form::block_m <= 32 && (is_narrowed || (Codes::bits > 4 && (!Form::one_group || Form::takes_sorted)));
  static constexpr int most_commit_steps =
      Form::fp8     ? (Form::wgmma && Form::takes_dense && Form::one_group && Codes::bits == 4 ? 4 : Form::commit_steps)
      : is_narrowed ? (Width <= 32 ? 4 : 2)
                    : Form::commit_steps;
  static constexpr int commit_steps = Form::f32_x && sum_steps == 1 ? 1 : std::min(most_commit_steps, is_tight ? 2 : 4);
  static constexpr int operand_steps = Form::fp8 ? 2 : 1;
  static_assert(Form::wgmma || commit_steps == operand_steps);

  // ptxas moves no load across a wgmma, so a lone warp would wait for each load, shuffle and lookup in turn. Some
  // shapes have no registers for loading a step ahead.
  static constexpr bool has_room_ahead =
      Form::one_group ? Form::takes_dense && Codes::bits == 4 && (Form::block_m == 32 || Form::registers > 80)
                      : commit_steps <= 2;
  static constexpr bool fetches_ahead = Form::wgmma && !Form::f32_x && has_room_ahead;

  // FP8 takes K in many short runs, and wgmma can begin each from zero for free.
  static constexpr bool restarts_sums = Form::fp8 && Form::wgmma;

  // With mma.sync, ptxas overlaps as many steps as it can see until it runs out of registers. Skipping the second half
  // of a chunk in which K has ended limits its view.
  static constexpr bool checks_halfway =
      !Form::wgmma && (!Form::one_group || Form::fp8 || (Form::tiles > 1 && !Form::f32_x));

  // A stage is given back only once the next has been begun, so that the tensor cores never drain. ptxas then
  // keeps the last operands' registers through the whole kernel, so only one of its loops can afford that.
  static constexpr bool releases_late = Form::fp8 || (Form::wgmma && !Form::f32_x && !is_narrowed);

  // Nor does ptxas move a load across a branch. Narrow M blocks have too little wgmma to hide one at every other step,
  // so they have a commit group's code twice, for regular groups and for any.
  static constexpr bool branches_once = Form::wgmma && !Form::f32_x && !Form::fp8 && !Form::one_group && Width <= 64;

  using Words = typename Codes::Word[Form::tiles][Codes::loaded_steps];
  using Operands = uint32_t[commit_steps / operand_steps][Form::tiles][4];

  // The commit group that begins at `first_step`.
  __device__ __forceinline__ void dequantize(bool regular, ptx::SharedAddress weights, int chunk, int first_step,
                                             Words& words, Operands& operands) {
#pragma unroll
    for (int t = 0; t < Form::tiles; ++t) {
      const auto fetch = [&](int step) {
        if (step % Codes::loaded_steps == 0)
          Codes::load(words[t], weights + words_offset_ + Codes::word_offset(t, step, 0));
        if (step == 0) dequantizers_[t].begin_chunk(regular, weights, chunk, lookups_);
        dequantizers_[t].fetch(regular, step, words[t][step % Codes::loaded_steps], lookups_);
      };
#pragma unroll
      for (int step = first_step; step < first_step + commit_steps; ++step) {
        if (!fetches_ahead || step == 0) fetch(step);
        uint32_t(&operand)[4] = operands[(step - first_step) / operand_steps][t];
        if constexpr (Form::fp8) {
          uint32_t pairs[4];
          dequantizers_[t].dequantize(pairs);
          operand[step % 2 * 2] = ptx::round_to_e4m3(pairs[0], pairs[2]);
          operand[step % 2 * 2 + 1] = ptx::round_to_e4m3(pairs[1], pairs[3]);
        } else {
          dequantizers_[t].dequantize(operand);
        }
        if (fetches_ahead && step + 1 < chunk_steps) fetch(step + 1);
      }
    }
  }

  template <size_t... Tiles>
  __device__ Dequantizers make_dequantizers(const CtaTile<Form>& cta_tile, Place place,
                                            const RowFactors<Form> (&factors)[Form::tiles],
                                            std::index_sequence<Tiles...>) const {
    return {GemmDequantizer<Form>(call_, cta_tile.expert, place.row(cta_tile, Tiles), factors[Tiles], lane_)...};
  }

  // With wgmma, the commit group is only begun on return, and the one before it complete.
  __device__ void multiply(ptx::SharedAddress stage, int step, Operands& operands, Sums& sums, bool from_zero) const {
    constexpr int operand_bytes = step_columns * 2;  // of a row of x
    const int first = step / operand_steps;
    const ptx::SharedAddress half = stage + first / 4 * Form::half_bytes;
    if constexpr (Form::wgmma) {
      constexpr auto type = Form::fp8 ? ptx::Inputs::e4m3 : Operand::is_f16 ? ptx::Inputs::f16 : ptx::Inputs::bf16;
      ptx::hold_in_registers(operands);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < commit_steps / operand_steps; ++i) {
        const uint64_t x = ptx::swizzled_operand(stage, half - stage + (first + i) % 4 * operand_bytes);
#pragma unroll
        for (int t = 0; t < Form::tiles; ++t) ptx::wgmma<type, Width>(sums[t], operands[i][t], x, !from_zero || i > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    } else {
      if (from_zero) memset(sums, 0, sizeof sums);
      // Each ldmatrix gets both halves of the operand, for two x tiles.
      const int in_half =
          x_offset<Form>(lane_ / 16 * operand_rows + lane_ % 8, lane_ / 8 % 2) ^ first % 4 * operand_bytes;
#pragma unroll
      for (int x_tile = 0; x_tile < Form::x_tiles; x_tile += 2) {
        uint32_t x[4];
        ptx::load_matrices(x, half + in_half + x_tile * GemmGeometry::swizzle_bytes);
#pragma unroll
        for (int t = 0; t < Form::tiles; ++t) {
          constexpr auto mma = Form::fp8 ? ptx::mma_e4m3 : Operand::mma;
          mma(sums[t][x_tile], operands[0][t], x[0], x[1]);
          mma(sums[t][x_tile + 1], operands[0][t], x[2], x[3]);
        }
      }
    }
  }

  __device__ static void add_to_totals(const float (&factors)[2], Sums& sums, Sums& totals) {
    static_assert(Form::tiles == 1);
    wait_for(sums);
#pragma unroll
    for (int x_tile = 0; x_tile < Form::x_tiles; ++x_tile) add_scaled(factors, sums[0][x_tile], totals[0][x_tile]);
  }

  __device__ static void wait_for(Sums& sums) {
    if constexpr (Form::wgmma) {
      ptx::wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < Form::tiles * Width / operand_rows; ++i)
        ptx::hold_in_registers(sums[i % Form::tiles][i / Form::tiles]);
    }
  }

  const GemmCall& call_;
  int chunk_offset_;
  int words_offset_;
  unsigned lane_;
  SharedLookups lookups_;
  Dequantizers dequantizers_;
};

// Calls visit(width) with the least of the form's widths that holds the tokens. Each has a loop of its own, since a
// branch before every wgmma costs a fifth of the speed.
template <class Form, int Width = Form::least_width, class Visit>
__device__ void with_width(int tokens, const Visit& visit) {
  if constexpr (Width < Form::block_m) {
    if (tokens > Width) return with_width<Form, Width + Form::width_step>(tokens, visit);
  }
  visit(std::integral_constant<int, Width>());
}

}  // namespace nybble::impl::cuda
