// Every measured number in the planners and their models. rates.cpp has the values for each architecture, and
// benchmarks/fit_plans.cpp fits new ones. What happens within an SM counts in its clocks. What waits for DRAM, L2 or
// the launch of a kernel counts in nanoseconds, and a share of the bandwidth is of the peak that the device reports.
#pragma once

#include <array>
#include <span>

#include "cuda/plan/gpu.hpp"

namespace nybble::impl::cuda {

// The index of the rates for a matrix's family.
constexpr size_t rated_family(const Layout& layout) { return static_cast<size_t>(layout.codec_family()); }

struct GemvRates {
  // The share of the bandwidth that a plain read gets, and that one CTA per SM gets: such CTAs drift apart, and the
  // slowest finish alone. With a table the next kernel starts early, and takes more of it.
  float read_efficiency;
  float lone_cta_efficiency;
  float lone_table_slowdown;

  // What one SM takes in. With a single stage in flight its copies pause between stages, and copies of a single chunk
  // are slow to issue.
  std::array<float, 2> weight_bytes_per_clock;  // where one warp copies, and where several do
  float x_bytes_per_clock;
  float single_stage_slowdown;
  float single_chunk_slowdown;

  // For one warp and one chunk, with one and with two tiles of x.
  struct OfFamily {
    std::array<float, 2> chunk_clocks;
    std::array<float, 2> clocks_per_sum;
    float warps_to_hide_latency;  // on a scheduler; fewer take as long
    float crowded_clocks;         // where no SM has room for the next call to start in
  };
  std::array<OfFamily, 4> families;

  // With a queue, each warp also waits between its work items.
  float queued_warps_to_hide_latency;
  float queued_slowdown;

  float tma_x_clocks;     // one stage
  float x_copy_clocks;    // one warp, two rows of a chunk
  float shared_x_clocks;  // for each row and N block: all begin by asking L2 for the same lines
  float x_gather_ns;      // one warp, four tokens of a chunk: a round trip to L2
  float passes_slowdown;  // where M takes several passes over the weights

  // Starting and ending a CTA, adding up a warp's sums of eight rows of x, and doubling split_k.
  float cta_clocks;
  float item_clocks;  // the same for a work item from a queue
  float source_clocks;
  float split_k_clocks;

  // These pace the copies and place the CTAs, in gemv_planner.cpp. No estimate depends on them, so a fit leaves them.
  float latency_ns;       // of DRAM under load
  float gap_ns;           // between two kernels
  float short_kernel_ns;  // up to which CTAs do not spread
  float long_kernel_ns;   // over which lone CTAs drift far apart
};

struct GemmRates {
  // Clocks for one tile and one step. The tensor cores also do the 16-bit arithmetic of dequantizing, so the two add
  // up.
  struct Loop {
    float per_x_row;
    float dequantizing;
    float rounding_to_fp8;
    std::array<float, 4> small_groups;  // more, by family, where groups end inside chunks
  };
  Loop hidden;  // where other warps of the scheduler hide a warp's latencies
  Loop alone;
  float least_per_x_row;     // of a step: the GPU throttles its power, so wider M blocks than 128 gain nothing
  float ldmatrix_per_x_row;  // which a warp's tiles share
  float odd_groups;
  float fused_scale_saving;  // for bf16 without zero points
  float f32_scaling;         // for each row of an f32 x: scaling a small group's sums,
  float f32_offsets;         // and the product of its own that an offset takes
  float step_slowdown;       // where producers issue every copy themselves

  float read_efficiency;
  float copy_bytes_per_clock;  // into one SM
  float copy_share;            // of their time that copies cost even where they are hidden
  float refill_ns;             // from emptying a stage until it is full again

  // For each wave of CTA tiles, and for each unit of results: 64 outputs of one x row.
  float wave_clocks;
  float store_clocks_per_unit;
  float exchange_clocks;
  float exchange_clocks_per_rank;
  float exchange_clocks_per_unit;
  float exchange_clocks_per_unit_and_rank;

  float slice_clocks;  // a CTA's pause between two K slices that it takes in turn

  float launch_ns;
  float no_room_ns;  // where the next kernel cannot start beside this one,
  float lookups_ns;  // and more to fill lookups, where a narrow CTA waits for a whole SM

  // Where it can, two of its CTAs may be placed on one SM. That is likelier after a product of another shape, with
  // large clusters, and where the next kernel is triggered late on a GPU that has no idle SM.
  float uneven_placement;
  float uneven_placement_of_clusters;
  float uneven_placement_when_full;
  float spread_slowdown;  // CTAs that spread avoid that, but fewer of them can start early

  // CTAs that share an SM fetch x twice, and a routed product's last CTA tiles fall on them unevenly.
  float routed_sharing_slowdown;
  float sorted_fp8_slowdown;  // its shape has registers for one warpgroup fewer than the 16-bit ones

  float gather_ns_per_token;  // of a chunk: a round trip to L2 for every six
  float prepared_elements_per_clock;
  float rounding_ns;  // of the kernel that rounds x to FP8, beyond moving its bytes
};

struct Rates {
  GemvRates gemv;
  GemmRates gemm;
  float preparing_ns;  // one more kernel in the chain

  // The share of a work item by which the last CTA to find a queue empty ends later than the average.
  float queue_tail;

  // The kernel that adds up K slices in scratch.
  float adding_ns;
  float added_bytes_per_sm_clock;
};

// A row of the table.
struct Rate {
  const char* name;
  float& (*in)(Rates& rates);
  std::array<double, 3> by_arch;
};

std::span<const Rate> rate_table();

// The fallback has no plans, and so no rates.
const Rates& rates_of(Arch arch);

}  // namespace nybble::impl::cuda
