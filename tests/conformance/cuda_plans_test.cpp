// The decode kernel under plans that this GPU would not choose, as other GPUs and other shapes will.
#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include "conformance/product.hpp"

namespace nybble::conformance {
namespace {

std::vector<Target> decode_kernels() {
  std::vector<Target> targets = every_kernel(Backend::cuda);
  std::erase_if(targets, [](const Target& target) { return target.kernel == "plain"; });
  return targets;
}

CONFORMANCE_SUITE(CudaPlans, decode_kernels());

// A short ring, so that it goes round many times, and small enough for any GPU.
std::string draw_plan(Random& random, const std::string& kernel, int split, int phases) {
  const int64_t strips = random.between(1, 8 / phases);
  const int64_t stages = phases == 8 ? 1 : random.between(1, strips > 4 ? 2 : 3);
  const int64_t depth = strips * phases <= 2 ? random.between(1, 2) : 1;
  return fmt::format("{} split={} phases={} strips={} stage_chunks={} stages={} window={} x_warps={}", kernel, split,
                     phases, strips, phases * depth, stages, random.between(1, stages),
                     random.between(1, 9 - strips * phases));
}

// The order of sums is `split` and `phases`: every other setting must leave the bits alone.
TEST_P(CudaPlans, AreAllRightAndAgreeWhereTheyAddAlike) {
  Random random(5);
  for (int split = 1; split <= (target().kernel == "hopper" ? 8 : 1); split *= 2) {
    for (int phases = 1; phases <= 8; phases *= 2) {
      for (int i = 0; i < 4; ++i) {
        // With nine chunks, a large cluster has warps with none.
        const int64_t k = i == 0 ? 1096 : random.between(100, 900) * 8;
        const QuantizedMatrix matrix =
            random_matrix({random.between(1, 400), k, random.pick<int64_t>({32, 48, 64, 128}), DType::bf16,
                           random.one_in(2), false, i == 3},
                          random.bits());
        const PackedMatrix packed = pack(matrix, device());
        const DType type = random.pick(kernel_types);
        const CallKind kind{random.between(1, 20), type, type};
        const std::string plans[] = {draw_plan(random, target().kernel, split, phases),
                                     draw_plan(random, target().kernel, split, phases)};
        const PackedMatrix first = unstable::force(packed, plans[0]);
        ASSERT_TRUE(computes(matrix, first, {.kind = kind, .bias_type = DType::f16}));

        const HostArray x = gaussian(type, kind.m, k, random.bits());
        ASSERT_TRUE(
            same_bits(multiply(x, first, DType::f32), multiply(x, unstable::force(packed, plans[1]), DType::f32)))
            << plans[0] << " against " << plans[1];
      }
    }
  }
}

// Scratch of any size and alignment is used as far as it goes, and no further.
TEST_P(CudaPlans, PrepareXInWhateverScratchThereIs) {
  const QuantizedMatrix matrix = random_matrix({.n = 64, .k = 8200, .act_order = true}, 6);
  const PackedMatrix packed = unstable::force(pack(matrix, device()), target().kernel + " prepare_x=1");
  constexpr size_t guard = 64;
  for (const DType type : {DType::f16, DType::f32}) {
    const HostArray x = gaussian(type, 41, matrix.k(), 7);
    const Expected expected(x, matrix, {x.rows(), type, type});
    const DeviceArray on_device(device(), x);
    for (const int64_t rows : {1, 19, 41}) {
      const size_t bytes = scratch_bytes(packed, rows);
      const Buffer memory = poisoned_buffer(device(), 3 + bytes + guard);
      const DeviceArray y(device(), type, x.rows(), matrix.n());
      const MatmulOptions options{.scratch = {memory.data(), bytes, 3}};
      EXPECT_EQ(unstable::plan(on_device.view(), packed, y.view(), options).ends_with("prepare_x=1"), rows > 1);
      matmul(on_device.view(), packed, y.view(), options);
      EXPECT_TRUE(expected.matches(y.read()));

      std::vector<std::byte> around(3 + guard);
      memory.read(around.data(), 3);
      memory.read(around.data() + 3, guard, 3 + bytes);
      EXPECT_EQ(around, std::vector<std::byte>(around.size(), poison));
    }
  }
}

}  // namespace
}  // namespace nybble::conformance
