#include "cuda/plan.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "cuda/decode_model.hpp"

namespace nybble::impl::cuda {
namespace {

struct Setting {
  std::string_view name;
  int DecodePlan::*member;
  int most;
};

constexpr std::array<Setting, 7> settings{{
    {"split", &DecodePlan::split, max_split},
    {"strips", &DecodePlan::band_strips, max_multiply_warps},
    {"phases", &DecodePlan::phases, max_multiply_warps},
    {"stage_chunks", &DecodePlan::stage_chunks, 32},
    {"stages", &DecodePlan::stages, max_stages},
    {"window", &DecodePlan::window, max_stages},
    {"x_warps", &DecodePlan::x_warps, max_block_warps - 2},
}};

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> names(settings.size());
  std::ranges::transform(settings, names.begin(), &Setting::name);
  return names;
}

// The hardware keeps this much shared memory for itself, with every block.
constexpr int reserved_shared_bytes = 1024;

// The memory's latency under load, and what it takes to ride out the gap between two kernels.
constexpr int least_clocks_in_flight = 1900;
constexpr int most_clocks_in_flight = 4400;
constexpr int long_kernel_clocks = 30000;

// The limit of a grid's second dimension.
constexpr int64_t max_passes = 65535;

// Enough to fill a GPU. More rows of x are staged in turns, so that the scratch stays small.
constexpr int64_t max_staged_tokens = 256;

// Up to this M, a row's bits do not depend on M.
constexpr int invariant_rows = 8;

int or_else(int setting, int otherwise) { return setting != 0 ? setting : otherwise; }

// Given how the work is divided, fills in whichever of the other settings are still 0.
DecodePlan complete(DecodePlan plan, const Problem& problem, const Gpu& gpu) {
  const Layout& layout = problem.layout;
  plan.tokens = static_cast<int>(std::min<int64_t>(problem.m, max_x_rows / x_rows_per_token(problem.x_type)));

  const int spare_warps = max_block_warps - 1 - plan.band_strips * plan.phases;
  plan.gather_x = problem.x_access != XAccess::copied && !plan.stage_x;
  plan.x_warps =
      or_else(plan.x_warps,
              plan.gather_x ? spare_warps
                            : std::min({spare_warps, ceil_div(plan.tokens * x_rows_per_token(problem.x_type), 3), 3}));

  // Half a multiprocessor, even where less would do: a third block would leave another multiprocessor idle.
  // The staging kernel's blocks need their reserve beside the two.
  const int half = (gpu.shared_bytes - (plan.stage_x ? reserved_shared_bytes : 0)) / 2 - reserved_shared_bytes;
  const auto stages_that_fit = [&] {
    const DecodeGeometry geometry(layout, problem.x_type, plan);
    return (half - geometry.ring_offset) / geometry.stage_bytes;
  };
  if (plan.stage_chunks == 0) {
    // Short copies are slow to issue, but a ring of two stages is worse.
    plan.stage_chunks = std::max(plan.phases, plan.band_strips == 1 ? 4 : 2);
    while (plan.stage_chunks > plan.phases && stages_that_fit() < 3) plan.stage_chunks /= 2;
  }
  const DecodeGeometry geometry(layout, problem.x_type, plan);
  const int all_of_k = ceil_div(geometry.stretch_chunks, plan.stage_chunks);
  plan.stages = or_else(plan.stages, std::min(all_of_k, std::clamp(stages_that_fit(), 2, max_stages)));
  plan.shared_bytes = std::max(half, geometry.ring_offset + plan.stages * geometry.stage_bytes);

  // Requests in flight must cover the memory's latency. Those beyond only queue, and hold up the end of the previous
  // kernel, so a small matrix, whose time is mostly that wait, gets few. The blocks that run at once share them.
  const int64_t clock_bytes = gpu.memory_bytes_per_clock;
  const auto bytes_in_flight =
      static_cast<int>(std::clamp(static_cast<int64_t>(layout.bytes() / 4), least_clocks_in_flight * clock_bytes,
                                  most_clocks_in_flight * clock_bytes));
  const int blocks = std::min(geometry.bands * plan.split, 2 * gpu.multiprocessors);
  const int window = (bytes_in_flight / blocks + geometry.x_offset / 2) / geometry.x_offset;
  plan.window = or_else(plan.window, std::clamp(window, 1, plan.stages));

  // Over a long kernel, lone blocks drift so far apart that the first leave before the last admit the next kernel.
  // Its blocks then land two to a multiprocessor, which costs more than the gap that starting them early leaves.
  plan.admits_next_early =
      blocks <= gpu.multiprocessors && static_cast<int64_t>(layout.bytes()) > long_kernel_clocks * clock_bytes;
  return plan;
}

bool can_run(const DecodePlan& plan, const Gpu& gpu) {
  return plan.shared_bytes + reserved_shared_bytes <= gpu.shared_bytes && plan.window <= plan.stages &&
         1 + plan.x_warps + plan.band_strips * plan.phases <= max_block_warps;
}

struct Choice {
  DecodePlan plan = {};
  float clocks = std::numeric_limits<float>::infinity();

  void keep_faster(const Choice& other) {
    if (other.clocks < clocks) *this = other;
  }
};

// The best band, and way to get x, for a given order of sums.
Choice fastest_band(DecodePlan plan, const Problem& problem, const Gpu& gpu) {
  Choice best;
  const bool can_stage =
      problem.x_access != XAccess::copied && problem.scratch_tokens >= std::min<int64_t>(problem.m, max_x_rows);
  const int most = std::min(max_multiply_warps / plan.phases, or_else(plan.band_strips, problem.layout.strips));
  for (plan.band_strips = or_else(plan.band_strips, 1); plan.band_strips <= most; ++plan.band_strips) {
    for (const bool stage_x : {false, true}) {
      if (stage_x && !can_stage) continue;
      plan.stage_x = stage_x;
      const DecodePlan candidate = complete(plan, problem, gpu);
      if (can_run(candidate, gpu)) best.keep_faster({candidate, estimate_clocks(candidate, problem, gpu)});
    }
  }
  return best;
}

// Calls visit(plan) with each order of sums, a `split` and `phases`, that agrees with the settings in `fixed`.
template <class Visit>
void for_each_order(const DecodePlan& fixed, const Problem& problem, const Gpu& gpu, const Visit& visit) {
  const int most_split = gpu.best_kernel == Kernel::hopper ? std::min(max_split, problem.layout.chunks) : 1;
  DecodePlan plan = fixed;
  for (plan.split = or_else(fixed.split, 1); plan.split <= or_else(fixed.split, most_split); plan.split *= 2) {
    for (plan.phases = 1; plan.phases <= max_multiply_warps; plan.phases *= 2) {
      if (or_else(fixed.phases, plan.phases) == plan.phases && fixed.stage_chunks % plan.phases == 0) visit(plan);
    }
  }
}

// Rows that must keep their bits all take one order: the best for one row and for eight together, whatever this call's
// M, view and scratch. It must also serve a full pass, which `batch_invariant` asks of it.
DecodePlan invariant_order(const DecodePlan& fixed, Problem problem, const Gpu& gpu) {
  if (problem.x_access == XAccess::gathered_as_it_lies) problem.x_access = XAccess::copied;
  problem.scratch_tokens = 0;
  Choice best;
  for_each_order(fixed, problem, gpu, [&](const DecodePlan& order) {
    const auto clocks_at = [&](int64_t m) {
      problem.m = m;
      return fastest_band(order, problem, gpu).clocks;
    };
    if (std::isfinite(clocks_at(max_x_rows))) best.keep_faster({order, clocks_at(1) + clocks_at(invariant_rows)});
  });
  return std::isfinite(best.clocks) ? best.plan : fixed;
}

DecodePlan plan_decode(DecodePlan fixed, const Problem& problem, const Gpu& gpu) {
  if (problem.m <= invariant_rows || problem.batch_invariant) fixed = invariant_order(fixed, problem, gpu);
  Choice best;
  for_each_order(fixed, problem, gpu,
                 [&](const DecodePlan& order) { best.keep_faster(fastest_band(order, problem, gpu)); });
  require(std::isfinite(best.clocks),
          "the plan's settings contradict each other, or need more warps or shared memory than a block has");
  return best.plan;
}

DecodePlan read_settings(const ForcedPlan& forced, Kernel kernel) {
  DecodePlan fixed;
  for (const auto& [name, value] : forced.settings) {
    const auto* setting = std::ranges::find(settings, name, &Setting::name);
    require(kernel != Kernel::plain, "the plan has the setting '{}', but the kernel plain takes none", name);
    require(setting != settings.end(), "the plan has the unknown setting '{}'; the kernel {} takes {}", name,
            forced.kernel, fmt::join(setting_names(), ", "));
    require(value >= 1 && value <= setting->most, "the plan has {}={}; it must be from 1 to {}", name, value,
            setting->most);
    fixed.*setting->member = value;
  }
  require(fixed.split == 0 || std::has_single_bit(static_cast<unsigned>(fixed.split)),
          "the plan has split={}; it must be a power of two", fixed.split);
  require(fixed.split <= 1 || kernel == Kernel::hopper, "the plan has split={}, but only the kernel hopper can split K",
          fixed.split);
  return fixed;
}

}  // namespace

size_t scratch_bytes(const Layout& layout, int64_t max_m) {
  return max_m == 0 ? 0 : std::min(max_m, max_staged_tokens) * staged_columns(layout) * sizeof(float) + copy_bytes;
}

Problem make_problem(const View& x, const Weights& w, const MatmulOptions& options) {
  const auto aligned = [](int64_t bytes) { return bytes % copy_bytes == 0; };
  XAccess access = XAccess::copied;
  if (!aligned(reinterpret_cast<intptr_t>(x.data)) || !aligned(x.row_stride * 2)) access = XAccess::gathered_as_it_lies;
  if (x.dtype == DType::f32 || w.column_map != nullptr || !aligned(x.columns * 2)) access = XAccess::gathered;
  const size_t aligned_scratch = options.scratch_bytes - std::min<size_t>(options.scratch_bytes, copy_bytes);
  const size_t tokens = std::min<size_t>(aligned_scratch / (staged_columns(w.layout) * size_of(x.dtype)),
                                         std::min(x.rows, max_staged_tokens));
  return {w.layout, x.rows, x.dtype, access, options.batch_invariant, static_cast<int>(tokens)};
}

Plan make_plan(const Problem& problem, const Gpu& gpu, const std::optional<ForcedPlan>& forced) {
  Gpu as_run = gpu;
  DecodePlan fixed;
  if (forced) {
    as_run.best_kernel = static_cast<Kernel>(std::ranges::find(kernel_names, forced->kernel) - kernel_names.begin());
    fixed = read_settings(*forced, as_run.best_kernel);
  }
  if (as_run.best_kernel == Kernel::plain) return {Kernel::plain, max_passes * plain_pass_tokens, {}};
  const DecodePlan decode = plan_decode(fixed, problem, as_run);
  return {as_run.best_kernel, decode.stage_x ? problem.scratch_tokens : max_passes * decode.tokens, decode};
}

Plan recall_plan(const Problem& problem, const Gpu& gpu) {
  struct Entry {
    Problem problem;
    Gpu gpu;
    Plan plan;
  };
  // A model has a handful of shapes, so a short list that is overwritten in turn will do.
  thread_local std::array<std::optional<Entry>, 32> recent;
  thread_local size_t oldest = 0;
  for (const std::optional<Entry>& entry : recent) {
    if (entry && entry->problem == problem && entry->gpu == gpu) return entry->plan;
  }
  return recent[oldest++ % recent.size()].emplace(Entry{problem, gpu, make_plan(problem, gpu)}).plan;
}

std::string describe(const Plan& plan) {
  std::string text = kernel_names[static_cast<size_t>(plan.kernel)];
  if (plan.kernel == Kernel::plain) return text;
  for (const Setting& setting : settings) text += fmt::format(" {}={}", setting.name, plan.decode.*setting.member);
  if (plan.decode.stage_x) text += " (x staged)";
  return text;
}

}  // namespace nybble::impl::cuda
