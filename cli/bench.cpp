#include <nybble/unstable.hpp>

#include <algorithm>
#include <utility>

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

// Each workload alone, and after a model's last product its whole layer.
std::vector<std::span<const Workload>> list_runs(std::span<const Workload> workloads) {
  std::vector<std::span<const Workload>> runs;
  size_t layer_products = 0;
  for (size_t i = 0; i < workloads.size(); ++i) {
    runs.push_back(workloads.subspan(i, 1));
    const Model* model = workloads[i].model;
    if (model == nullptr || model->experts != 0 || ++layer_products < model->layer_shapes().size()) continue;
    runs.push_back(workloads.first(i + 1).last(std::exchange(layer_products, 0)));
  }
  return runs;
}

std::vector<Measurement> measure_all(const std::vector<Workload>& workloads, const BenchSettings& settings,
                                     const Device& device, Timer& timer) {
  const std::vector<std::span<const Workload>> runs = list_runs(workloads);
  Progress progress(runs.size() * measure_steps(settings));
  std::vector<Measurement> results;
  for (const std::span<const Workload> run : runs) {
    const std::vector<Measurement> more = run.front().generate
                                              ? measure_experts(run.front(), settings, device, timer, progress)
                                              : measure(run, settings, device, timer, progress);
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
