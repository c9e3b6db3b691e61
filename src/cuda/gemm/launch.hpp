#pragma once

#include "cuda/common/batches.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// On Hopper, only forced plans take the kernels with mma.sync. So only builds with tests or benchmarks spend time on
// them.
inline constexpr bool hopper_has_all_paths = NYBBLE_ALL_PATHS;

void load_gemm_kernels(int max_shared_bytes, bool with_wgmma);

// `x_scales` are those of a RoundedX. `slice_sums` is scratch, for a plan that reduces there.
void launch_gemm(const View& x, const float* x_scales, const Weights& w, const Epilogue& epilogue,
                 const Batches& batches, const Plan& plan, std::byte* slice_sums, int sms, bool pdl,
                 cudaStream_t stream);

}  // namespace nybble::impl::cuda
