// What FP8 activations mean on every device. cuda_fp8_test.cpp has the kernels that take them.
#include <nybble/unstable.hpp>

#include "conformance/routed.hpp"
#include "core/refusal.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

CONFORMANCE_SUITE(Fp8, every_kernel());
CONFORMANCE_SUITE(Fp8Views, every_device());

bool may_have_fp8(const Target& target) {
  return target.device.info().backend == Backend::cuda && target.kernel != "fallback";
}

TEST_P(Fp8, IsTheDefaultForFewRowsAndWithoutItsTensorCores) {
  const PackedMatrix w = target().pack(random_matrix({70, 264, 32}, 1));
  for (const int64_t m : {1, 16, may_have_fp8(target()) ? 8 : 300}) {
    const HostArray x = gaussian(DType::bf16, m, w.k(), 1);
    EXPECT_TRUE(same_bits(multiply(x, w, DType::f32, {.activations = Activations::fp8}), multiply(x, w, DType::f32)))
        << m;
  }

  const Stack gate_up(target(), {{64, 96, 32}, 4, Gate{}});
  const Stack down(target(), {{96, 32, 32}, 4});
  const HostRouting routing = random_routing(may_have_fp8(target()) ? 16 : 100, 2, 4, Spread::skewed, 1);
  const HostArray x = gaussian(DType::f16, routing.tokens(), 96, 1);
  EXPECT_TRUE(same_bits(run_block(x, gate_up, down, routing, {.activations = Activations::fp8}),
                        run_block(x, gate_up, down, routing)));
}

TEST_P(Fp8, KeepsThePromises) {
  const QuantizedMatrix matrix = random_matrix({136, 1160, 32}, 2);
  const PackedMatrix w = target().pack(matrix);
  for (const DType type : kernel_types) {
    const CallKind kind{37, type, type, true, Activations::fp8};
    EXPECT_TRUE(passes(check_accuracy(matrix, w, kind)));
    EXPECT_TRUE(passes(check_repeatable(w, kind, 3)));
    EXPECT_TRUE(passes(check_rows_independent(w, kind)));
    EXPECT_TRUE(passes(check_stays_in_views(w, kind)));
    EXPECT_TRUE(passes(check_nan_confined(w, kind)));
  }
}

TEST_P(Fp8Views, AreRefusedWhereTheyCannotServe) {
  const PackedMatrix w = target().pack(random_matrix({24, 64, 32}, 1));
  const DeviceArray x(device(), gaussian(DType::e4m3, 3, 64, 1));
  const DeviceArray wide_x(device(), gaussian(DType::f16, 3, 64, 1));
  const DeviceArray y(device(), DType::f32, 3, 24);
  const DeviceArray narrow_y(device(), DType::e4m3, 3, 24);
  const DeviceArray scales(device(), gaussian(DType::f32, 3, 1, 1));
  const DeviceArray two_scales(device(), gaussian(DType::f32, 2, 1, 1));
  const DeviceArray half_scales(device(), gaussian(DType::f16, 3, 1, 1));
  View in_y = y.view();
  in_y.columns = 1;
  const auto with = [&](const DeviceArray& input, const View& x_scales, Activations activations = Activations::fp8) {
    return [&, x_scales, activations] {
      matmul(input.view(), w, y.view(), {.activations = activations, .x_scales = x_scales});
    };
  };
  EXPECT_TRUE(refuses(with(x, {}), "there are no x_scales"));
  EXPECT_TRUE(refuses(with(wide_x, scales.view()), "only an e4m3 x takes them"));
  EXPECT_TRUE(refuses(with(x, two_scales.view()), "x_scales is 2 x 1; it must be 3 x 1"));
  EXPECT_TRUE(refuses(with(x, half_scales.view()), "x_scales is f16"));
  EXPECT_TRUE(refuses(with(x, in_y), "x_scales overlaps y"));
  EXPECT_TRUE(refuses([&] { matmul(wide_x.view(), w, narrow_y.view()); }, "y is e4m3"));
  if (device().info().backend == Backend::cuda) {
    EXPECT_TRUE(refuses(with(x, scales.view(), Activations::int16), "activations must be fp8"));
    EXPECT_TRUE(refuses(with(x, scales.view()), "an e4m3 x needs"));
  } else {
    EXPECT_TRUE(refuses(with(x, scales.view()), "only CUDA takes", NYBBLE_UNSUPPORTED));
  }
  const DeviceRouting routing(device(), random_routing(3, 1, 1, Spread::uniform, 1));
  EXPECT_TRUE(refuses([&] { routed_matmul(x.view(), w, routing.get(), y.view(), {}); }, "x is e4m3"));
  EXPECT_TRUE(refuses([&] { routed_matmul(wide_x.view(), w, routing.get(), y.view(), {.x_scales = scales.view()}); },
                      "the options have x_scales"));
  EXPECT_EQ(y.read().count_not_finite(), 3 * 24);
}

TEST(Fp8Reference, ScalesEachRow) {
  const QuantizedMatrix matrix = random_matrix({5, 32, 32}, 1);
  const HostArray x = gaussian(DType::e4m3, 2, 32, 1);
  const HostArray unscaled = exact_product(HostArray(DType::f32, x.view()), matrix);
  const std::array scales{0.5F, -8.0F};
  const HostArray y(DType::f64, 2, 5);
  for (const int64_t rows : {1, 2}) {
    reference_matmul(x.view(), matrix, y.view(), {.x_scales = {scales.data(), DType::f32, rows, 1}});
    EXPECT_EQ(y.get(0, 3), 0.5 * unscaled.get(0, 3));
    EXPECT_EQ(y.get(1, 4), scales.at(rows - 1) * unscaled.get(1, 4));
  }
}

}  // namespace
}  // namespace nybble::conformance
