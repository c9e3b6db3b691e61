#include "opencl/plan.hpp"

#include <gtest/gtest.h>

#include "core/error.hpp"

namespace nybble::impl::opencl {
namespace {

const Traits h100{.compute_units = 132, .max_threads = 1024, .local_bytes = 48 << 10, .max_image_bytes = 1LL << 32};
const Traits phone{.compute_units = 12,
                   .max_threads = 1024,
                   .local_bytes = 32 << 10,
                   .sub_group_sizes = {64},
                   .max_image_bytes = 1 << 30,
                   .images_are_faster = true};
const Traits least{.compute_units = 1, .max_threads = 32, .local_bytes = 16 << 10};

Format format_of(int64_t n, int64_t k, int64_t group_size = 32) {
  Format format;
  format.n = n;
  format.k = k;
  format.group_size = group_size;
  format.groups = ceil_div(k, group_size);
  return format;
}

std::vector<std::string> names_of(const Traits& traits) {
  std::vector<std::string> names;
  for (const Variant& variant : variants_of(traits)) names.push_back(variant.name());
  return names;
}

Method method_of(const Format& format, int64_t m, bool batch_invariant = false) {
  return choose_method(make_plan(format, 0, h100), format, m, batch_invariant, h100);
}

TEST(OpenClPlan, OffersWhatTheDeviceReportsWithTheBestFirst) {
  using Names = std::vector<std::string>;
  EXPECT_EQ(names_of(h100), (Names{"local", "local_image"}));
  EXPECT_EQ(names_of(phone), (Names{"subgroup64_image", "subgroup64", "local_image", "local"}));
  EXPECT_EQ(names_of(least), Names{"local"});
}

TEST(OpenClPlan, SplitsKFurtherWhereNIsSmall) {
  EXPECT_EQ(make_plan(format_of(10240, 8192), 0, h100).gemv.slices(), 16);
  EXPECT_EQ(make_plan(format_of(8192, 8192), 0, h100).gemv.slices(), 32);
  EXPECT_EQ(make_plan(format_of(2048, 8192), 0, h100).gemv.slices(), 64);
  EXPECT_EQ(make_plan(format_of(512, 8192), 0, h100).gemv.slices(), 128);
  EXPECT_EQ(make_plan(format_of(4096, 4096), 0, phone).gemv.quads, 64);
  EXPECT_EQ(make_plan(format_of(512, 4096), 0, phone).gemv.quads, 8);
}

TEST(OpenClPlan, FitsTheDeviceAndKeepsASliceInOneGroup) {
  for (const Traits& traits : {h100, phone, least}) {
    for (const int64_t n : {1, 100, 500, 2000, 4096, 100000}) {
      for (const int64_t group_size : {16, 32, 48, 128}) {
        const Plan plan = make_plan(format_of(n, 4096, group_size), 0, traits);
        const auto [threads, quads, words] = plan.gemv;
        EXPECT_LE(std::max(threads, plan.gemm_threads), traits.max_threads);
        EXPECT_EQ(threads % std::max(quads, plan.variant.sub_group), 0);
        EXPECT_EQ(group_size % (8 * words), 0);
        const int staged_tokens = quads == plan.variant.sub_group ? 1 : max_gemv_tokens;
        EXPECT_LE(staged_tokens * (threads + quads) * 16, traits.local_bytes);
      }
    }
  }
}

TEST(OpenClPlan, TakesABufferPastTheLimitOnImages) {
  const Format half_the_limit = format_of(1 << 15, 1 << 15);
  EXPECT_TRUE(make_plan(half_the_limit, 1 << 29, phone).variant.image);
  EXPECT_FALSE(make_plan(half_the_limit, (1 << 29) + 256, phone).variant.image);
  EXPECT_FALSE(make_plan(format_of(1 << 17, 1 << 15), 0, phone).variant.image);
}

TEST(OpenClPlan, TakesTheGemmOnlyWhereItFillsTheDevice) {
  EXPECT_EQ(method_of(format_of(57344, 8192), 8), Method::gemv);
  EXPECT_EQ(method_of(format_of(57344, 8192), 16), Method::gemv);
  EXPECT_EQ(method_of(format_of(57344, 8192), 128), Method::gemm);
  EXPECT_EQ(method_of(format_of(1024, 8192), 128), Method::gemv);
  EXPECT_EQ(method_of(format_of(1024, 8192), 4096), Method::gemm);
  EXPECT_EQ(method_of(format_of(57344, 8192), 4096, true), Method::gemv);
}

TEST(OpenClPlan, FollowsWhatIsForcedOrRefusesIt) {
  const Format format = format_of(8192, 8192);
  const Plan plan = make_plan(format, 0, h100, ForcedPlan{"local_image", {{"quads", 2}, {"gemm", 0}}});
  EXPECT_EQ(describe(plan, choose_method(plan, format, 4096, false, h100)), "local_image gemm=0 quads=2");
  EXPECT_THROW(make_plan(format, 0, h100, ForcedPlan{"local", {{"quads", 3}}}), Error);
  EXPECT_THROW(make_plan(format, 0, h100, ForcedPlan{"local", {{"gemm", 2}}}), Error);
}

}  // namespace
}  // namespace nybble::impl::opencl
