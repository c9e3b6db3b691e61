// What loading a model costs: opens a checkpoint of each format and size, and reads and packs its layers one by one.
// The files are written to the temporary folder first, and so are read from the page cache.
//
//   load_checkpoint [DEVICE]
#include <fmt/format.h>
#include <malloc.h>
#include <nybble/checkpoint.hpp>
#include <nybble/packed.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "support/model_files.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::benchmarks {
namespace {

using namespace test;
using Clock = std::chrono::steady_clock;

struct FileFormat {
  std::string_view name;
  LayerOptions layer;
  TestTensors (*tensors)(const std::string& stem, const TestLayer& layer);
};

constexpr int64_t n = 14336;
constexpr int64_t k = 4096;

TestTensors q4_0(const std::string& stem, const TestLayer& layer) { return {q4_0_tensor(stem + ".weight", layer)}; }
TestTensors gptq(const std::string& stem, const TestLayer& layer) { return gptq_tensors(stem, layer); }

constexpr std::array formats{
    FileFormat{"Q4_0", {n, k, 32}, q4_0}, FileFormat{"GPTQ", {n, k, 128}, gptq},
    FileFormat{"GPTQ, act-order", {.n = n, .k = k, .group_size = 128, .act_order = true}, gptq},
    FileFormat{"AWQ", {.n = n, .k = k, .group_size = 128, .zero_points = true}, awq_tensors},
    FileFormat{"compressed-tensors", {n, k, 128}, compressed_tensors}};

// One layer in each file, so that only one is ever in memory.
void write_model(const TemporaryFolder& folder, const TestTensors& layer, uint16_t layers) {
  const auto setting = [](const char* key, uint16_t value) {
    return gguf_string(key) + bytes_of<uint32_t>(2) + bytes_of(value);
  };
  for (uint16_t i = 0; i < layers; ++i) {
    TestTensors tensors = layer;
    for (TestTensor& tensor : tensors) tensor.name.insert(0, std::to_string(i));
    const std::string name = fmt::format("model-{:05}-of-{:05}", i + 1, layers);
    if (layer[0].type == "Q4_0") {
      folder.write(name + ".gguf",
                   gguf_file(tensors, {.settings = {setting("split.no", i), setting("split.count", layers)}}));
    } else {
      folder.write(name + ".safetensors", safetensors_file(tensors));
    }
  }
}

struct Load {
  double open_seconds = 0;
  double seconds = 0;
  double file_bytes = 0;
  double packed_bytes = 0;
};

Load load(const TemporaryFolder& folder, const Device& device, const Threads& threads) {
  const auto start = Clock::now();
  const auto elapsed = [start] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  const Checkpoint checkpoint(folder.path());
  Load result{.open_seconds = elapsed()};
  std::vector<PackedMatrix> model;
  for (const Entry& entry : checkpoint.entries()) {
    model.push_back(pack(checkpoint.layer(entry.name, threads), device, {.threads = threads}));
    result.file_bytes += entry.bytes;
    result.packed_bytes += model.back().blob().bytes;
  }
  result.seconds = elapsed();
  return result;
}

// Memory that the allocator kept from the run before would spare this one its page faults.
Load median_load(const TemporaryFolder& folder, const Device& device, const Threads& threads) {
  std::array<Load, 5> runs;
  for (Load& run : runs) {
    malloc_trim(0);
    run = load(folder, device, threads);
  }
  std::ranges::sort(runs, {}, &Load::seconds);
  return runs[runs.size() / 2];
}

double private_bytes() {
  const std::string status = read_file("/proc/self/status");
  return 1024 * std::stod(status.substr(status.find("RssAnon:") + 8));
}

double peak_private_bytes(const TemporaryFolder& folder, const Device& device) {
  malloc_trim(0);
  const double before = private_bytes();
  double peak = before;
  {
    const std::jthread sampler([&peak](const std::stop_token& stop) {
      while (!stop.stop_requested()) peak = std::max(peak, private_bytes());
    });
    load(folder, device, {.count = 1});
  }
  return peak - before;
}

void run(const Device& device) {
  fmt::print("{}; layers of {} x {}; {} threads in all\n\n", device.info().name, n, k,
             std::thread::hardware_concurrency());
  constexpr const char* row = "{:<18} {:>7} {:>8} {:>14} {:>9} {:>8} {:>10}\n";
  fmt::print(row, "format", "file MB", "open ms", "GB/s, 1 thread", "GB/s, all", "peak MB", "allowed MB");
  for (const FileFormat& format : formats) {
    const TestTensors layer = format.tensors(".up", random_layer(format.layer));
    for (const uint16_t layers : {5, 50}) {
      const TemporaryFolder folder;
      write_model(folder, layer, layers);
      const Load one = median_load(folder, device, {.count = 1});
      const Load all = median_load(folder, device, {});
      const auto megabytes = [](double bytes) { return std::lround(bytes / 1e6); };
      const auto rate = [](const Load& load) { return fmt::format("{:.2f}", load.file_bytes / load.seconds / 1e9); };
      fmt::print(row, format.name, megabytes(one.file_bytes), fmt::format("{:.1f}", 1e3 * one.open_seconds), rate(one),
                 rate(all), megabytes(peak_private_bytes(folder, device)),
                 megabytes(one.packed_bytes * (1.1 + 2.0 / layers)));
    }
  }
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int count, char** arguments) {
  try {
    nybble::benchmarks::run(nybble::Device(count > 1 ? arguments[1] : "cpu"));
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
