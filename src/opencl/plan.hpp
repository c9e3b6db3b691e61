// Which kernels serve a matrix on an OpenCL device, and which of them a call: pure functions of what the device
// reports.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/forced_plan.hpp"
#include "core/format.hpp"

namespace nybble::impl::opencl {

struct Traits {
  int compute_units = 1;
  int max_threads = 1;  // in a work-group
  int64_t local_bytes = 0;
  std::vector<int> sub_group_sizes = {};  // that its compiler grants, the best first
  int64_t max_image_bytes = 0;            // 0 if it has no images
  bool images_are_faster = false;
};

// What the GEMM's tile takes.
inline constexpr int least_threads = 32;
inline constexpr int64_t least_local_bytes = 16 << 10;

// What the kernels use of a device.
struct Variant {
  std::string name() const;

  int sub_group = 0;  // its size; with 0, lanes meet in local memory
  bool image = false;
};

// The usual one comes first.
std::vector<Variant> variants_of(const Traits& traits);

// A lane takes a quad of rows, which is one 16-byte load for each word of eight columns.
inline constexpr int quad_rows = 4;
inline constexpr int max_gemv_tokens = 8;
inline constexpr int gemm_block_n = 128;

// A work-group is `quads` lanes along N, times slices of K. The slices take turns, `words` at a time. This alone fixes
// the order of the sums, and it does not depend on M.
struct GemvShape {
  int block_n() const { return quads * quad_rows; }
  int slices() const { return threads / quads; }

  int threads;
  int quads;
  int words;
};

enum class Method { gemv, gemm };

struct Plan {
  int gemm_tokens() const { return gemm_threads / 2; }

  Variant variant;
  GemvShape gemv;
  int gemm_threads;
  std::optional<Method> method;  // if one is forced
};

// `blob_offset` counts against the limit on images, which start where their buffer does.
Plan make_plan(const Format& stored, int64_t blob_offset, const Traits& traits,
               const std::optional<ForcedPlan>& forced = std::nullopt);

Method choose_method(const Plan& plan, const Format& stored, int64_t m, bool batch_invariant, const Traits& traits);

std::string describe(const Plan& plan, Method method);

}  // namespace nybble::impl::opencl
