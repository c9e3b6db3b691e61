#include "cuda/plan/gemm_planner.hpp"

#include <algorithm>
#include <utility>

#include "cuda/plan/gemm_model.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int sm_registers = 65536;

bool allows(int fixed, int value) { return fixed == 0 || fixed == value; }

// FP8 costs accuracy, so it must be clearly faster.
constexpr float least_fp8_gain = 1.05F;

using Choice = Fastest<GemmPlan>;

class Search {
 public:
  Search(const GemmPlan& fixed, const Problem& problem, const Gpu& gpu) : fixed_(fixed), problem_(problem), gpu_(gpu) {
    if (problem.may_round_x) try_shapes(XKind::fp8);
    // Rows that must keep their bits take FP8 at every M.
    if (fixed.fp8 != 0 || (problem.may_round_x && problem.batch_invariant)) return;
    const bool can_prepare = problem.x_access != XAccess::copied && problem.scratch_tokens > 0;
    for (int prepare_x = can_prepare ? fixed.prepare_x : 0; prepare_x <= (can_prepare ? 1 : 0); ++prepare_x) {
      plan_.prepare_x = prepare_x;
      plan_.gather_x = problem.x_access != XAccess::copied && prepare_x == 0;
      try_shapes(problem.x_type == DType::f32 ? XKind::f32 : XKind::half);
    }
  }

  const Choice& best() const { return best_; }

 private:
  const GemmShape& shape() const { return gemm_shapes[plan_.shape]; }

  void try_shapes(XKind kind) {
    plan_.fp8 = kind == XKind::fp8 ? 1 : 0;
    std::pair<int64_t, int> previous;
    for (plan_.shape = 0; plan_.shape < std::ssize(gemm_shapes); ++plan_.shape) {
      plan_.block_m = shape().block_m;
      plan_.warp_tiles = shape().warp_tiles;
      if (shape().wgmma != (gpu_.arch == Arch::hopper) || shape().x != kind ||
          !(problem_.experts != 0 ? shape().takes_sorted() : shape().takes_dense()) ||
          (problem_.layout.code_bits > 4 && !shape().takes_wide_codes()) || !allows(fixed_.block_m, plan_.block_m) ||
          !allows(fixed_.warp_tiles, plan_.warp_tiles)) {
        continue;
      }
      // Shapes grow, and a larger one is of no use unless it takes fewer M blocks.
      const std::pair blocks{ceil_div<int64_t>(modelled_tokens(plan_, problem_), shape().block_tokens()),
                             plan_.warp_tiles};
      if (std::exchange(previous, blocks) == blocks && problem_.experts == 0) continue;
      // No CTA of a cluster is left without a chunk, even where a larger split is forced.
      const int wanted_split_k = fixed_.split_k != 0 ? fixed_.split_k : max_split_k;
      const int most_split_k = std::min(wanted_split_k, problem_.layout.chunks);
      for (plan_.split_k = fixed_.split_k != 0 ? most_split_k : 1; plan_.split_k <= most_split_k; ++plan_.split_k) {
        plan_.reduction = reduction();
        if (gpu_.can_split(plan_.ranks())) try_ctas();
      }
    }
  }

  Reduction reduction() const {
    if (plan_.split_k == 1) return Reduction::none;
    if (has_clusters(gpu_.arch)) return Reduction::cluster;
    return can_add_in_scratch(problem_, modelled_tokens(plan_, problem_), plan_.split_k, gpu_) ? Reduction::scratch
                                                                                               : Reduction::in_turn;
  }

  void try_ctas() {
    for (plan_.warpgroups = 1; plan_.warpgroups <= shape().max_warpgroups; ++plan_.warpgroups) {
      const int cta_registers = (1 + plan_.warpgroups) * warpgroup_threads * shape().registers;
      const int most = std::min(max_ctas_per_sm, sm_registers / cta_registers);
      for (plan_.ctas_per_sm = 1; plan_.ctas_per_sm <= most; ++plan_.ctas_per_sm) {
        if (allows(fixed_.warpgroups, plan_.warpgroups) && allows(fixed_.ctas_per_sm, plan_.ctas_per_sm))
          try_n_blocks();
      }
    }
  }

  // The fewest N blocks that the warpgroups allow, and the most that take no more waves.
  void try_n_blocks() {
    const int warpgroup_tiles = ceil_div(problem_.layout.strips, shape().warpgroup_strips());
    const int fewest = ceil_div(warpgroup_tiles, plan_.warpgroups);
    const auto m_blocks = ceil_div<int64_t>(modelled_tokens(plan_, problem_), shape().block_tokens());
    const auto filling = [&](int ctas_per_sm) {
      const int64_t clusters = gpu_.clusters_at_once(plan_.ranks(), ctas_per_sm);
      return static_cast<int>(std::min<int64_t>(warpgroup_tiles, round_up(fewest * m_blocks, clusters) / m_blocks));
    };
    int previous = 0;
    for (const int n_blocks : {fewest, filling(1), filling(plan_.ctas_per_sm)}) {
      plan_.n_blocks = fixed_.n_blocks != 0 ? std::min(fixed_.n_blocks, warpgroup_tiles) : n_blocks;
      const int used_warpgroups = ceil_div(warpgroup_tiles, plan_.n_blocks);
      const bool fits =
          fixed_.warpgroups != 0 ? used_warpgroups <= plan_.warpgroups : used_warpgroups == plan_.warpgroups;
      plan_.spreads = plan_.ctas_per_sm > 1 && can_spread(plan_.n_blocks * m_blocks, plan_.split_k, problem_, gpu_);
      if (std::exchange(previous, plan_.n_blocks) != plan_.n_blocks && fits) try_stages();
    }
  }

  void try_stages() {
    const auto geometry = [&] { return GemmGeometry(problem_.layout, 1, plan_); };
    // A CTA of the kernel that prepares x needs its reserve beside these.
    const int room = (gpu_.shared_bytes - plan_.prepare_x * reserved_shared_bytes) / plan_.ctas_per_sm / 128 * 128 -
                     reserved_shared_bytes;
    const int for_stages =
        room - GemmGeometry::fixed_bytes(problem_.layout, shape()) - GemmGeometry::totals_bytes(plan_);
    plan_.stages = fixed_.stages != 0 ? fixed_.stages : std::min(max_stages, for_stages / geometry().stage_bytes);
    plan_.shared_bytes = room;
    if (plan_.stages >= 2 && geometry().used_bytes <= room) {
      best_.keep_faster({plan_, expected_clocks(plan_, problem_, gpu_) * (plan_.fp8 != 0 ? least_fp8_gain : 1)});
    }
  }

  const GemmPlan& fixed_;
  const Problem& problem_;
  const Gpu& gpu_;
  GemmPlan plan_;
  Choice best_;
};

// Rows that must keep their bits all take one split: that which loses least over small, middling and large batches,
// whatever this call's M, view and scratch.
int invariant_split_k(Problem problem, const Gpu& gpu) {
  GemmPlan fixed;
  problem.x_access = XAccess::copied;
  problem.holds_slices = true;
  std::array<float, max_split_k> losses{};
  for (const int64_t m : {16, 128, 2048}) {
    problem.m = m;
    std::array<float, max_split_k> clocks{};
    for (fixed.split_k = 1; fixed.split_k <= max_split_k; ++fixed.split_k) {
      clocks[fixed.split_k - 1] = Search(fixed, problem, gpu).best().clocks;
    }
    for (int i = 0; i < max_split_k; ++i) losses[i] += clocks[i] / std::ranges::min(clocks);
  }
  return static_cast<int>(std::ranges::min_element(losses) - losses.begin()) + 1;
}

}  // namespace

int64_t launch_tokens(const GemmPlan& plan, const Problem& problem) {
  // CTA tiles and rows are counted in 32 bits.
  const int64_t m_blocks = std::min(1 << 16, (1 << 30) / problem.layout.strips);
  const int64_t most = m_blocks * gemm_shapes[plan.shape].block_tokens();
  if (plan.fp8 != 0 && problem.experts == 0)
    return std::min(most, ceil_div(problem.m, ceil_div(problem.m, max_rounded_tokens)));
  return plan.prepare_x != 0 ? std::min<int64_t>(most, problem.scratch_tokens) : most;
}

int64_t modelled_tokens(const GemmPlan& plan, const Problem& problem) {
  const int block_tokens = gemm_shapes[plan.shape].block_tokens();
  const int64_t tokens = problem.experts != 0 ? problem.passes(block_tokens) * block_tokens : problem.m;
  return std::min(tokens, launch_tokens(plan, problem));
}

std::optional<GemmPlan> plan_gemm(GemmPlan fixed, const Problem& problem, const Gpu& gpu) {
  // CTAs that split K take one CTA tile each, and a routed product does not know how many it has.
  if (problem.experts != 0) fixed.split_k = 1;
  if (problem.batch_invariant && fixed.split_k == 0) {
    fixed.split_k = invariant_split_k(problem, gpu);
  }
  return Search(fixed, problem, gpu).best().plan;
}

}  // namespace nybble::impl::cuda
