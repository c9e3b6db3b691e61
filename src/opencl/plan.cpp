#include "opencl/plan.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/error.hpp"
#include "core/tiles.hpp"

namespace nybble::impl::opencl {
namespace {

constexpr int most_gemv_threads = 256;
constexpr int most_gemm_threads = 128;

// A longer row would lose too much in the GEMM's one running sum.
constexpr int64_t max_gemm_columns = 1 << 20;

// Each lane brings four floats of each token, in rows that are padded by one lane. A table lies beside them.
int64_t local_x_bytes(const GemvShape& shape) {
  return int64_t{max_gemv_tokens} * (shape.threads + shape.quads) * 16 + int64_t{sizeof(Table)};
}

int threads_of(const Traits& traits, int most) {
  return std::min(most, static_cast<int>(std::bit_floor<unsigned>(traits.max_threads)));
}

// Widest first. A wider N block shares x among more lanes, and a narrower one splits K more ways.
std::vector<GemvShape> gemv_shapes(const Variant& variant, const tiles::Layout& layout, const Traits& traits) {
  const int block_words = layout.block_words();
  const int least_words = 4 / std::gcd(layout.code_bits, 4);  // whose codes fill whole 32 bits
  std::vector<GemvShape> shapes;
  if (variant.sub_group != 0) shapes.push_back({threads_of(traits, most_gemv_threads), variant.sub_group, block_words});
  for (int words = block_words; words >= least_words; words /= 2) {
    GemvShape shape{threads_of(traits, most_gemv_threads), 2 * words, words};
    while (shape.threads > std::max(shape.quads, variant.sub_group) && local_x_bytes(shape) > traits.local_bytes) {
      shape.threads /= 2;
    }
    shapes.push_back(shape);
  }
  return shapes;
}

int setting(const std::optional<ForcedPlan>& forced, const std::string& name) {
  return forced && forced->settings.contains(name) ? forced->settings.at(name) : -1;
}

// A compute unit holds about two of the largest work-groups. Where there are more N blocks, smaller ones end more
// evenly.
GemvShape with_room_for_all_n_blocks(GemvShape shape, int64_t n, const Traits& traits) {
  if (shape.threads == most_gemv_threads && n > int64_t{2} * traits.compute_units * shape.block_n()) shape.threads /= 2;
  return shape;
}

GemvShape choose_shape(const std::vector<GemvShape>& shapes, int64_t n, int forced_quads, const Traits& traits) {
  std::vector<int> known;
  for (const GemvShape& shape : shapes) {
    // Nearly every compute unit must get an N block.
    const bool fills_device = 8 * n >= int64_t{7} * traits.compute_units * shape.block_n();
    if (forced_quads < 0 ? fills_device : shape.quads == forced_quads)
      return with_room_for_all_n_blocks(shape, n, traits);
    known.push_back(shape.quads);
  }
  require(forced_quads < 0, "the plan has quads={}; for this matrix it must be one of {}", forced_quads,
          fmt::join(known, ", "));
  return shapes.back();
}

// In multiply-adds of the busiest compute unit, for each column.
double cost(int64_t n, int block_n, int64_t m, int pass_tokens, double efficiency, const Traits& traits) {
  const int64_t groups = ceil_div<int64_t>(n, block_n) * ceil_div<int64_t>(m, pass_tokens);
  return static_cast<double>(ceil_div<int64_t>(groups, traits.compute_units) * block_n * pass_tokens) / efficiency;
}

}  // namespace

std::string Variant::name() const {
  return (sub_group != 0 ? fmt::format("subgroup{}", sub_group) : "local") + (image ? "_image" : "");
}

std::vector<Variant> variants_of(const Traits& traits) {
  std::vector<int> sizes = traits.sub_group_sizes;
  sizes.push_back(0);
  std::vector<Variant> variants;
  for (const int size : sizes) {
    for (const bool image : {traits.images_are_faster, !traits.images_are_faster}) {
      if (!image || traits.max_image_bytes != 0) variants.push_back({size, image});
    }
  }
  return variants;
}

Plan make_plan(const Format& stored, int64_t blob_offset, const Traits& traits,
               const std::optional<ForcedPlan>& forced) {
  const std::vector<Variant> variants = variants_of(traits);
  Variant variant = variants.front();
  if (forced) {
    const auto named = std::ranges::find(variants, forced->kernel, &Variant::name);
    require(named != variants.end(), "the compiler does not grant the kernel {} for this matrix", forced->kernel);
    variant = *named;
    for (const auto& [name, value] : forced->settings) {
      require((name == "quads" && value > 0) || (name == "gemm" && (value == 0 || value == 1)),
              "the plan has {}={}; the kernel {} takes quads, and gemm as 0 or 1", name, value, forced->kernel);
    }
  }
  const tiles::Layout layout(stored);
  variant.image = variant.image && blob_offset + layout.groups_offset(0) <= traits.max_image_bytes;

  const int gemm = setting(forced, "gemm");
  return {variant, choose_shape(gemv_shapes(variant, layout, traits), stored.n, setting(forced, "quads"), traits),
          threads_of(traits, most_gemm_threads),
          gemm < 0 ? std::nullopt : std::optional(gemm == 1 ? Method::gemm : Method::gemv)};
}

Method choose_method(const Plan& plan, const Format& stored, int64_t m, bool batch_invariant, const Traits& traits) {
  if (plan.method) return *plan.method;
  if (m <= max_gemv_tokens || batch_invariant || stored.k > max_gemm_columns) return Method::gemv;
  // The share of the arithmetic peak that each reaches on an H100. The GEMV dequantizes again for every eight tokens.
  constexpr double gemv_efficiency = 0.42;
  constexpr double gemm_efficiency = 0.55;
  return cost(stored.n, gemm_block_n, m, plan.gemm_tokens(), gemm_efficiency, traits) <
                 cost(stored.n, plan.gemv.block_n(), m, max_gemv_tokens, gemv_efficiency, traits)
             ? Method::gemm
             : Method::gemv;
}

std::string describe(const Plan& plan, Method method) {
  return plan.variant.name() + (method == Method::gemm ? " gemm=1" : fmt::format(" gemm=0 quads={}", plan.gemv.quads));
}

}  // namespace nybble::impl::opencl
