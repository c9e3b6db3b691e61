// The time is that of reading the weights from memory, or that of the busiest SM. The constants are in
// clocks, and were fitted on an H100 to forced plans of layer shapes of 1B to 70B models, at M = 1, 8 and 16. Those for
// gathering are estimates.
#include "cuda/plan/gemv_model.hpp"

#include <algorithm>

#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int schedulers = 4;  // in an SM

// The share of the peak bandwidth that a plain read gets, and that one CTA per SM gets: such CTAs
// drift apart, and the slowest finish alone.
constexpr float read_efficiency = 0.945F;
constexpr float lone_cta_efficiency = 0.875F;

// Beside lone CTAs with a table, the next kernel starts early and takes bandwidth.
constexpr float lone_table_slowdown = 1.3F;

// What one SM takes in. With a single stage in flight its copies pause between stages, and copies of a
// single chunk are slow to issue.
constexpr float weight_bytes_per_clock = 27.5F;
constexpr float x_bytes_per_clock = 18.3F;
constexpr float single_stage_slowdown = 1.24F;
constexpr float single_chunk_slowdown = 1.15F;

// One warp and one chunk, with one and with two tiles of x.
struct Dequantizer {
  std::array<float, 2> chunk_clocks;
  std::array<float, 2> clocks_per_sum;
  float warps_to_hide_latency;  // on a scheduler; fewer take as long
  float crowded_clocks;         // where CTAs leave no room for the next call to start in
};

// By family.
constexpr std::array dequantizers{Dequantizer{{255, 395}, {25, 34}, 1.1F, 500},
                                  Dequantizer{{304, 433}, {23.5F, 49.5F}, 2.4F, 1470},
                                  Dequantizer{{312, 378}, {23, 37}, 2.43F, 2380}};

constexpr float tma_x_clocks = 150;      // one stage
constexpr float x_copy_clocks = 46;      // one warp, two rows of a chunk
constexpr float shared_x_clocks = 1;     // for each row and N block: all begin by asking L2 for the same lines
constexpr float x_gather_clocks = 1500;  // one warp, four tokens of a chunk: a round trip to L2

// Several passes over the weights, as measured against the GEMM at M = 20 to 48.
constexpr float passes_slowdown = 1.17F;
constexpr float passes_slowdown_without_pdl = 1.27F;

// Starting and ending a CTA, adding up a warp's sums of eight rows of x, and doubling the split.
constexpr float cta_clocks = 3250;
constexpr float source_clocks = 24;
constexpr float split_k_clocks = 220;

float x_clocks_per_chunk(const GemvPlan& plan, const GemvGeometry& geometry, int ctas_at_once) {
  if (plan.tma_x) return tma_x_clocks / real(plan.stage_chunks);
  if (!plan.gather_x) return real(ceil_div(geometry.x_rows, 2 * plan.x_warps)) * x_copy_clocks;
  const int elements = ctas_at_once * plan.tokens * chunk_columns;  // at about one a clock
  return real(ceil_div(plan.tokens, 4)) * x_gather_clocks / real(plan.x_warps) + real(elements);
}

}  // namespace

float estimate_clocks(const GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  const Layout& layout = problem.layout;
  const GemvGeometry geometry(layout, problem.x_type, plan);
  const int64_t passes = problem.passes(plan.tokens);

  const int sms = clusters_at_once(gpu, plan.split_k) * plan.split_k;
  const auto ctas = ceil_div<int64_t>(passes * geometry.n_blocks * plan.split_k, sms);  // on the busiest
  const int at_once = ctas > 1 && plan.shared_bytes <= gpu.shared_bytes / 2 ? 2 : 1;
  const float waves = real(ceil_div<int64_t>(ctas, at_once));

  const float efficiency =
      ctas > 1 ? read_efficiency : lone_cta_efficiency / (layout.family == Family::table ? lone_table_slowdown : 1);
  const float memory = real(passes) * real(layout.bytes()) / (efficiency * real(gpu.memory_bytes_per_clock));

  const float chunks = real(geometry.slice_chunks);
  const float clocks_per_chunk = real(plan.cta_strips * layout.chunk_bytes) / weight_bytes_per_clock +
                                 real(geometry.x_rows * GemvGeometry::x_chunk_bytes) / x_bytes_per_clock;
  const float copying = real(at_once) * chunks * clocks_per_chunk * (plan.window == 1 ? single_stage_slowdown : 1) *
                        (plan.stage_chunks == 1 ? single_chunk_slowdown : 1);

  const size_t kind = geometry.x_rows > operand_rows ? 1 : 0;
  const Dequantizer& dequantizer = dequantizers[static_cast<size_t>(layout.family)];
  // CTAs with few warps put theirs on the same schedulers.
  const int busiest_scheduler = ceil_div(at_once * std::max(geometry.consumer_warps, schedulers), schedulers);
  const float sharing = std::max(dequantizer.warps_to_hide_latency, real(busiest_scheduler));
  const float multiplying =
      real(ceil_div(geometry.slice_chunks, plan.k_warps)) * sharing *
      (dequantizer.chunk_clocks[kind] + real(chunk_steps / sum_steps(layout)) * dequantizer.clocks_per_sum[kind]);

  const float adding_up = real(geometry.consumer_warps) * source_clocks * real(geometry.x_rows) / operand_rows +
                          real(geometry.split_k_bits) * split_k_clocks;
  const float starting =
      ctas > 1 ? dequantizer.crowded_clocks : real(geometry.n_blocks * geometry.x_rows) * shared_x_clocks;
  const float wave = overlapped(copying, multiplying, chunks * x_clocks_per_chunk(plan, geometry, at_once)) +
                     cta_clocks + starting + adding_up;
  const float looping = passes == 1 || problem.experts != 0 ? 1
                        : has_pdl(gpu.arch)                 ? passes_slowdown
                                                            : passes_slowdown_without_pdl;
  return looping * overlapped(memory, waves * wave) + (plan.prepare_x != 0 ? preparing_clocks : 0);
}

}  // namespace nybble::impl::cuda
