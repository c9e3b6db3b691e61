// What `nybble bench` can be asked to measure.
#pragma once

#include <nybble/matmul.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/experts.hpp"
#include "harness/named_formats.hpp"

namespace nybble::cli {

struct Shape {
  int64_t n = 0;
  int64_t k = 0;

  bool operator==(const Shape&) const = default;
};

// The products of one transformer layer: q/k/v fused, the attention's output, gate/up fused, and down. Or else its
// block of experts.
struct Model {
  std::string_view name;
  std::array<Shape, 4> shapes;
  const harness::ExpertModel* experts = nullptr;
};

constexpr Model model_of(const harness::ExpertModel& experts) { return {experts.name, {}, &experts}; }

inline constexpr std::array models{
    Model{"llama-8b", {{{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}}},
    Model{"llama-70b", {{{10240, 8192}, {8192, 8192}, {57344, 8192}, {8192, 28672}}}},
    model_of(harness::expert_models[0]),
    model_of(harness::expert_models[1]),
    model_of(harness::expert_models[2]),
};

struct GeneratedFormat {
  const harness::NamedFormat* named = nullptr;  // or else integer zero points, by the next two
  int64_t group_size = 128;
  bool zero_points = false;
  bool act_order = false;

  bool operator==(const GeneratedFormat&) const = default;
};

// How calls follow each other on a GPU.
enum class Launch {
  chain,      // back to back, each free to start while the last one drains
  spaced,     // with a small elementwise kernel after each, whose time is included
  serial,     // back to back, with overlap of launches off
  rewritable  // as chain, but the weights are not declared unchanged
};

inline constexpr std::array launches{Launch::chain, Launch::spaced, Launch::serial, Launch::rewritable};

constexpr const char* name_of(Launch launch) {
  return std::array{"chain", "spaced", "serial", "rewritable"}.at(static_cast<size_t>(launch));
}

constexpr const char* name_of(Activations activations) {
  return activations == Activations::int16 ? "int16" : activations == Activations::int8 ? "int8" : "f32";
}

struct BenchSettings {
  std::vector<int64_t> batches{1, 8, 16};
  std::vector<Launch> launches{Launch::chain};
  DType dtype = DType::bf16;
  std::optional<std::string> plan;
  Activations activations = Activations::int16;
  bool batch_invariant = false;
  bool without_cublas = false;
};

}  // namespace nybble::cli
