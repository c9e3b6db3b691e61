// How good the CUDA planner's choices are: times them beside every other plan that can be forced, on the layers of real
// models, whole and in shards. Each timing is short, so single figures are rougher than those of `nybble bench`.
//
//   sweep_plans [KERNEL [MODEL [FORMAT]]] > timings.csv
//
// The timings are to fit a model to, and the verdict goes to standard error.
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <stdexcept>

#include "harness/device_array.hpp"
#include "harness/named_formats.hpp"
#include "harness/random.hpp"

namespace nybble::benchmarks {
namespace {

struct Model {
  std::string_view name;
  int64_t hidden;
  int64_t queries;
  int64_t keys;
  int64_t intermediate;
};

constexpr std::array models{Model{"llama-8b", 4096, 4096, 1024, 14336},    Model{"llama-70b", 8192, 8192, 1024, 28672},
                            Model{"qwen-7b", 3584, 3584, 512, 18944},      Model{"gemma-27b", 5376, 4096, 2048, 21504},
                            Model{"mistral-24b", 5120, 4096, 1024, 32768}, Model{"gpt-oss", 2880, 4096, 512, 2880},
                            Model{"llama-1b", 2048, 2048, 512, 8192},      Model{"qwen-4b", 2560, 4096, 1024, 9728}};

// Rising, so that the heat of large batches does not slow the small ones.
constexpr std::array<int64_t, 12> batches{1, 8, 16, 17, 32, 48, 64, 96, 128, 192, 256, 512};

using Shape = std::pair<int64_t, int64_t>;

std::set<Shape> layer_shapes(std::string_view only) {
  std::set<Shape> shapes;
  for (const Model& model : models) {
    if (!only.empty() && model.name != only) continue;
    for (const int64_t ways : {1, 2, 4, 8}) {
      shapes.insert({{(model.queries + 2 * model.keys) / ways, model.hidden},
                     {model.hidden, model.queries / ways},
                     {2 * model.intermediate / ways, model.hidden},
                     {model.hidden, model.intermediate / ways}});
    }
  }
  if (shapes.empty()) throw std::invalid_argument(fmt::format("there is no model called '{}'", only));
  return shapes;
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Many of these cannot run, and the planner completes the others. Left out are splits of K that only add waves.
std::vector<std::string> candidates(const std::string& kernel, int64_t n, int64_t m) {
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  std::vector<std::string> plans;
  for (int split_k = 1; split_k <= 8; ++split_k) {
    for (int k_warps = 1; k_warps <= 8 && m <= 48; k_warps *= 2) {
      for (int cta_strips = 1; cta_strips * k_warps <= 8; ++cta_strips) {
        plans.push_back(fmt::format("{} split_k={} cta_strips={} k_warps={}", kernel, split_k, cta_strips, k_warps));
      }
    }
    for (const int block_m : {16, 32, 64, 128, 192, 256}) {
      if (m <= 16 || block_m >= 2 * m || block_m * 16 <= m) continue;
      for (const auto& [warp_tiles, warpgroups] : {std::pair{1, 1}, {1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}}) {
        const int64_t ctas = (n / (int64_t{64} * warp_tiles * warpgroups) + 1) * ((m - 1) / block_m + 1) * split_k;
        for (int ctas_per_sm = 1; ctas_per_sm <= 3; ++ctas_per_sm) {
          if (split_k > 1 && ctas > int64_t{ctas_per_sm + 1} * sms) continue;
          plans.push_back(fmt::format("{} block_m={} warp_tiles={} warpgroups={} split_k={} ctas_per_sm={}", kernel,
                                      block_m, warp_tiles, warpgroups, split_k, ctas_per_sm));
        }
      }
    }
  }
  return plans;
}

// Times graphs of calls that rotate through copies of one matrix, too many for L2.
class Stopwatch {
 public:
  Stopwatch(const Device& device, Shape shape, const harness::NamedFormat& format)
      : first_(pack(harness::random_matrix(format.of_shape(shape.first, shape.second), 1), device)),
        x_(device, harness::gaussian(DType::bf16, batches.back(), shape.second, 2)),
        y_(device, DType::bf16, batches.back(), shape.first) {
    constexpr size_t rotated_bytes = 200'000'000;
    constexpr size_t max_copies = 64;
    const Memory blob = first_.blob();
    while (copies_.size() < std::clamp<size_t>(rotated_bytes / blob.bytes, 3, max_copies)) {
      const Buffer& memory = memories_.emplace_back(device, blob.bytes);
      check(cudaMemcpy(memory.data(), blob.data, blob.bytes, cudaMemcpyDeviceToDevice));
      copies_.push_back(attach(device, first_.descriptor(), {memory.data(), blob.bytes}));
    }
    check(cudaDeviceSynchronize());
  }

  // In full; empty if it cannot run.
  std::string complete(const std::string& plan, int64_t m) const {
    try {
      return unstable::plan(rows_of(x_, m), unstable::force(first_, plan), rows_of(y_, m));
    } catch (const Error&) {
      return "";
    }
  }

  double microseconds(const std::string& plan, int64_t m, int replays) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeRelaxed));
    for (const PackedMatrix& w : copies_) {
      matmul(rows_of(x_, m), unstable::force(w, plan), rows_of(y_, m),
             {.stream = cudaStreamPerThread, .blob_unchanged = true});
    }
    check(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    check(cudaGraphInstantiate(&replay, graph, 0));

    std::array<cudaEvent_t, 2> marks{};
    for (const int count : {1, replays}) {  // the first is the warm-up
      for (int i = 0; i < count; ++i) check(cudaGraphLaunch(replay, cudaStreamPerThread));
      cudaEvent_t& mark = marks[marks[0] == nullptr ? 0 : 1];
      check(cudaEventCreate(&mark));
      check(cudaEventRecord(mark, cudaStreamPerThread));
    }
    float milliseconds = 0;
    check(cudaEventSynchronize(marks[1]));
    check(cudaEventElapsedTime(&milliseconds, marks[0], marks[1]));
    for (cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
    return milliseconds * 1e3 / replays / static_cast<double>(copies_.size());
  }

 private:
  static View rows_of(const harness::DeviceArray& array, int64_t m) {
    View view = array.view();
    view.rows = m;
    return view;
  }

  PackedMatrix first_;
  harness::DeviceArray x_;
  harness::DeviceArray y_;
  std::vector<Buffer> memories_;
  std::vector<PackedMatrix> copies_;
};

struct Cell {
  double chosen;
  double best;
};

// The fastest of many rough timings is flattered by luck, so it and the planner's choice are timed again.
Cell sweep_cell(const Stopwatch& stopwatch, const std::string& kernel, Shape shape, int64_t m) {
  constexpr int careful_replays = 5;
  const std::string chosen = stopwatch.complete(kernel, m);
  std::set<std::string> plans{chosen};
  for (const std::string& candidate : candidates(kernel, shape.first, m))
    plans.insert(stopwatch.complete(candidate, m));
  plans.erase("");

  std::map<double, std::string> by_time;
  for (const std::string& plan : plans) {
    const double time = stopwatch.microseconds(plan, m, 1);
    fmt::print("{},{},{},{:.2f},{},{}\n", shape.first, shape.second, m, time, plan == chosen ? 1 : 0, plan);
    by_time[time] = plan;
  }
  const double of_chosen = stopwatch.microseconds(chosen, m, careful_replays);
  return {of_chosen, std::min(of_chosen, stopwatch.microseconds(by_time.begin()->second, m, careful_replays))};
}

harness::NamedFormat format_called(std::string_view name) {
  if (name.empty()) return {};
  const auto* found = std::ranges::find(harness::named_formats, name, &harness::NamedFormat::name);
  if (found == harness::named_formats.end())
    throw std::invalid_argument(fmt::format("there is no format called '{}'", name));
  return *found;
}

void sweep(const std::string& wanted_kernel, std::string_view model, std::string_view format) {
  const Device device("cuda");
  const std::string kernel = wanted_kernel.empty() ? unstable::kernels(device).front() : wanted_kernel;
  const std::set<Shape> shapes = layer_shapes(model);
  double losses = 0;
  int inversions = 0;
  fmt::print("n,k,m,microseconds,chosen,plan\n");
  for (const Shape& shape : shapes) {
    const Stopwatch stopwatch(device, shape, format_called(format));
    double slowest = 0;
    for (const int64_t m : batches) {
      const Cell cell = sweep_cell(stopwatch, kernel, shape, m);
      std::fflush(stdout);
      losses += cell.chosen / cell.best - 1;
      if (slowest > 1.1 * cell.chosen) {
        ++inversions;
        fmt::print(stderr, "{}x{}: M = {} takes {:.1f} us, and a smaller one {:.1f}\n", shape.first, shape.second, m,
                   cell.chosen, slowest);
      }
      slowest = std::max(slowest, cell.chosen);
    }
  }
  const size_t cells = shapes.size() * batches.size();
  fmt::print(
      stderr,
      "Over {} cells the chosen plan takes {:.1f}% longer than the best. In {} a smaller M is over 10% slower.\n",
      cells, 100 * losses / static_cast<double>(cells), inversions);
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) {
  try {
    nybble::benchmarks::sweep(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : "", argc > 3 ? argv[3] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sweep_plans: %s\n", error.what());
    return 1;
  }
}
