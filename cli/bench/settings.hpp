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
#include "harness/models.hpp"
#include "harness/named_formats.hpp"
#include "harness/timer/timer.hpp"

namespace nybble::cli {

using harness::Launch;
using harness::Model;
using harness::Shape;
using harness::Timer;

struct GeneratedFormat {
  const harness::NamedFormat* named = nullptr;  // or else integer zero points, by the next two
  int64_t group_size = 128;
  bool zero_points = false;
  bool act_order = false;

  bool operator==(const GeneratedFormat&) const = default;
};

constexpr const char* name_of(Activations activations) {
  return std::array{"int16", "int8", "f32", "fp8"}.at(static_cast<size_t>(activations));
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
