#include <nybble/unstable.hpp>

#include <algorithm>

#include "bench/measure.hpp"
#include "bench/measure_experts.hpp"
#include "bench/report.hpp"
#include "commands.hpp"
#include "error.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::cli {
namespace {

std::vector<Workload> list_workloads(const BenchArguments& arguments) {
  if (arguments.checkpoint) return checkpoint_workloads(Checkpoint(*arguments.checkpoint));
  std::vector<Workload> workloads;
  for (const Model* model : arguments.models) {
    if (model->experts != 0) {
      workloads.push_back(experts_workload(*model, arguments.format));
      continue;
    }
    for (const Shape& shape : model->layer_shapes())
      workloads.push_back(generated_workload(shape, arguments.format, model));
  }
  for (const Shape& shape : arguments.shapes) workloads.push_back(generated_workload(shape, arguments.format));
  return workloads;
}

// Tried on a tiny matrix, so that a slip in the plan shows before any long work.
void require_known_plan(const std::string& plan, const Device& device) {
  try {
    unstable::force(pack(harness::random_matrix({.n = 1, .k = 1}, 0), device), plan);
  } catch (const Error& error) {
    if (error.status() != NYBBLE_INVALID_ARGUMENT) throw;
    fail<UsageError>("--plan: {}", error.what());
  }
}

void require_possible(const BenchSettings& settings, const std::vector<Workload>& workloads, const Device& device,
                      const Timer& timer) {
  constexpr int64_t max_activations = int64_t{1} << 30;
  if (!timer.has_launch_modes() && settings.launches != std::vector{Launch::chain}) {
    fail<UsageError>("--launch is for CUDA; on {} the only mode is chain", device.info().name);
  }
  const int64_t batch = std::ranges::max(settings.batches);
  for (const Workload& workload : workloads) {
    const auto [n, k] = workload.shape;
    if (std::max(n, k) <= max_activations / batch) continue;
    fail<UsageError>("--batch {} is too large for {}x{}; x and y may each have up to 2^30 values", batch, n, k);
  }
  if (settings.plan) require_known_plan(*settings.plan, device);
}

std::vector<Measurement> measure_all(const std::vector<Workload>& workloads, const BenchSettings& settings,
                                     const Device& device, Timer& timer) {
  Progress progress(workloads.size() * measure_steps(settings));
  std::vector<Measurement> results;
  for (const Workload& workload : workloads) {
    const std::vector<Measurement> more =
        (workload.generate ? measure_experts : measure)(workload, settings, device, timer, progress);
    results.insert(results.end(), more.begin(), more.end());
  }
  return results;
}

}  // namespace

void run_bench(const BenchArguments& arguments, const Device& device) {
  const std::unique_ptr<Timer> timer = harness::make_timer(device);
  const std::vector<Workload> workloads = list_workloads(arguments);
  require_possible(arguments.settings, workloads, device, *timer);

  const std::vector<Measurement> results = measure_all(workloads, arguments.settings, device, *timer);
  print_report(arguments, device, timer->has_launch_modes(), results);
  for (const Measurement& result : results) {
    if (result.accuracy.kept()) continue;
    fail("the result for {}x{} at batch {} is wrong: its error is {:.2e}, and at most {:.2e} is allowed",
         result.workload->shape.n, result.workload->shape.k, result.batch, result.accuracy.error,
         result.accuracy.bound);
  }
}

}  // namespace nybble::cli
