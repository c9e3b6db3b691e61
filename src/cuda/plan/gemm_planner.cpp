#include "cuda/plan/gemm_planner.hpp"

#include <algorithm>
#include <utility>

#include "cuda/plan/gemm_model.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int max_residents = 3;
constexpr int multiprocessor_registers = 65536;

bool allows(int fixed, int value) { return fixed == 0 || fixed == value; }

using Choice = Fastest<GemmPlan>;

class Search {
 public:
  Search(const GemmPlan& fixed, const Problem& problem, const Gpu& gpu) : fixed_(fixed), problem_(problem), gpu_(gpu) {
    const bool can_prepare = problem.x_access != XAccess::copied && problem.scratch_tokens > 0;
    for (int prepare_x = can_prepare ? fixed.prepare_x : 0; prepare_x <= (can_prepare ? 1 : 0); ++prepare_x) {
      plan_.prepare_x = prepare_x;
      plan_.gather_x = problem.x_access != XAccess::copied && prepare_x == 0;
      try_shapes();
    }
  }

  const Choice& best() const { return best_; }

 private:
  const GemmShape& shape() const { return gemm_shapes[plan_.shape]; }

  void try_shapes() {
    for (plan_.shape = 0; plan_.shape < std::ssize(gemm_shapes); ++plan_.shape) {
      plan_.slab_rows = shape().slab_rows;
      plan_.warp_tiles = shape().warp_tiles;
      if (shape().wgmma != (gpu_.best_kernel == Kernel::hopper) || shape().f32_x != (problem_.x_type == DType::f32) ||
          !allows(fixed_.slab_rows, plan_.slab_rows) || !allows(fixed_.warp_tiles, plan_.warp_tiles)) {
        continue;
      }
      // No block of a cluster is left without a chunk, even where a larger split is forced.
      const int wanted_split = fixed_.split != 0 ? fixed_.split : has_clusters(gpu_.best_kernel) ? max_split : 1;
      const int most_split = std::min(wanted_split, problem_.layout.chunks);
      for (plan_.split = fixed_.split != 0 ? most_split : 1; plan_.split <= most_split; ++plan_.split) try_blocks();
    }
  }

  void try_blocks() {
    for (plan_.warpgroups = 1; plan_.warpgroups <= shape().max_warpgroups; ++plan_.warpgroups) {
      const int block_registers = (1 + plan_.warpgroups) * warpgroup_threads * shape().registers;
      const int most = std::min(max_residents, multiprocessor_registers / block_registers);
      for (plan_.residents = 1; plan_.residents <= most; ++plan_.residents) {
        if (allows(fixed_.warpgroups, plan_.warpgroups) && allows(fixed_.residents, plan_.residents)) try_bands();
      }
    }
  }

  // The fewest bands that the warpgroups allow, and the most that take no more waves.
  void try_bands() {
    const int panels = ceil_div(problem_.layout.strips, shape().panel_strips());
    const int fewest = ceil_div(panels, plan_.warpgroups);
    const auto slabs = ceil_div<int64_t>(modelled_tokens(plan_, problem_), shape().slab_tokens());
    const auto filling = [&](int residents) {
      const int64_t clusters = clusters_at_once(gpu_, plan_.split, residents);
      return static_cast<int>(std::min<int64_t>(panels, round_up(fewest * slabs, clusters) / slabs));
    };
    int previous = 0;
    for (const int bands : {fewest, filling(1), filling(plan_.residents)}) {
      plan_.bands = fixed_.bands != 0 ? std::min(fixed_.bands, panels) : bands;
      const int used_warpgroups = ceil_div(panels, plan_.bands);
      const bool fits =
          fixed_.warpgroups != 0 ? used_warpgroups <= plan_.warpgroups : used_warpgroups == plan_.warpgroups;
      if (std::exchange(previous, plan_.bands) != plan_.bands && fits) try_ring();
    }
  }

  void try_ring() {
    const auto geometry = [&] { return GemmGeometry(problem_.layout, 1, plan_); };
    // A block of the kernel that prepares x needs its reserve beside these.
    const int room = (gpu_.shared_bytes - plan_.prepare_x * reserved_shared_bytes) / plan_.residents / 128 * 128 -
                     reserved_shared_bytes;
    plan_.stages =
        fixed_.stages != 0
            ? fixed_.stages
            : std::min(max_stages, (room - barrier_bytes - lookup_bytes(problem_.layout)) / geometry().stage_bytes);
    plan_.shared_bytes = room;
    if (plan_.stages >= 2 && geometry().used_bytes <= room) {
      best_.keep_faster({plan_, expected_clocks(plan_, problem_, gpu_)});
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
int invariant_split(Problem problem, const Gpu& gpu) {
  GemmPlan fixed;
  problem.x_access = XAccess::copied;
  std::array<float, max_split> losses{};
  for (const int64_t m : {16, 128, 2048}) {
    problem.m = m;
    std::array<float, max_split> clocks{};
    for (fixed.split = 1; fixed.split <= max_split; ++fixed.split) {
      clocks[fixed.split - 1] = Search(fixed, problem, gpu).best().clocks;
    }
    for (int i = 0; i < max_split; ++i) losses[i] += clocks[i] / std::ranges::min(clocks);
  }
  return static_cast<int>(std::ranges::min_element(losses) - losses.begin()) + 1;
}

}  // namespace

int64_t launch_tokens(const GemmPlan& plan, const Problem& problem) {
  // Patches and rows are counted in 32 bits.
  const int64_t slabs = std::min(1 << 16, (1 << 30) / problem.layout.strips);
  const int64_t most = slabs * gemm_shapes[plan.shape].slab_tokens();
  return plan.prepare_x != 0 ? std::min<int64_t>(most, problem.scratch_tokens) : most;
}

int64_t modelled_tokens(const GemmPlan& plan, const Problem& problem) {
  const int slab_tokens = gemm_shapes[plan.shape].slab_tokens();
  const int64_t tokens = problem.experts != 0 ? problem.passes(slab_tokens) * slab_tokens : problem.m;
  return std::min(tokens, launch_tokens(plan, problem));
}

std::optional<GemmPlan> plan_gemm(GemmPlan fixed, const Problem& problem, const Gpu& gpu) {
  // Clusters take one patch each, and a routed product does not know how many it has.
  if (problem.experts != 0) fixed.split = 1;
  if (problem.batch_invariant && fixed.split == 0 && has_clusters(gpu.best_kernel)) {
    fixed.split = invariant_split(problem, gpu);
  }
  return Search(fixed, problem, gpu).best().plan;
}

}  // namespace nybble::impl::cuda
