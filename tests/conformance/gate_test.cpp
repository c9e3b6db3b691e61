// The gated epilogue on dense matrices.
#include <cmath>

#include "conformance/product.hpp"
#include "core/refusal.hpp"
#include "harness/experts.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

constexpr auto activations = {GateActivation::silu, GateActivation::gelu, GateActivation::gelu_tanh,
                              GateActivation::clamped_swiglu};

CONFORMANCE_SUITE(Gates, every_kernel());

TEST_P(Gates, RandomCases) {
  Random random(1);
  for (const MatrixFormat& form : {MatrixFormat{.k = 512},
                                   {.k = 300, .zero_points = true, .act_order = true},
                                   q4_k.of_shape(0, 512),
                                   mxfp4.of_shape(0, 288)}) {
    for (const int64_t m : {1, 5, 16, 37, 150}) {
      MatrixFormat format = form;
      format.n = 2 * random.pick<int64_t>({1, 7, 24, 64, 83});
      const DType x_type = random.pick(kernel_types);
      Gate gate{random.pick({GateRows::halves, GateRows::interleaved}), random.pick(activations)};
      if (gate.activation == GateActivation::clamped_swiglu) gate.limit = 1.25F;
      EXPECT_TRUE(computes(target(), format,
                           {.kind = {m, x_type, random.one_in(3) ? DType::f32 : x_type, random.one_in(5)},
                            .y_place = random.one_in(2) ? Placement{} : Placement{format.n / 2 + 3, 1},
                            .alpha = random.pick({1.0F, -1.5F}),
                            .bias_type = random.one_in(2) ? std::optional(random.pick(kernel_types)) : std::nullopt,
                            .gate = gate,
                            .seed = random.bits()}));
    }
  }
}

// With x at 0, the sums are the bias.
TEST_P(Gates, FollowTheirDefinitionsEverywhere) {
  std::vector<double> gates{-3e38, -1e20, -1e4, -200, -90, 90, 200, 1e4, 1e20, 1e38};
  for (int i = -400; i <= 400; ++i) gates.push_back(i / 32.0);
  const int64_t outputs = std::ssize(gates);
  HostArray sums(DType::f32, 1, 2 * outputs);
  for (int64_t i = 0; i < outputs; ++i) {
    sums.set(0, i, gates[i]);
    sums.set(0, outputs + i, std::abs(gates[i]) > 100 ? 1 : static_cast<double>(i % 19) - 9.5);
  }
  const DeviceArray bias(device(), sums);
  for (const GateActivation activation : activations) {
    const Gate gate{.activation = activation};
    const PackedMatrix packed = target().pack(random_matrix({2 * outputs, 512}, 2), {.gate = gate});
    const HostArray y = multiply(HostArray(DType::bf16, 1, 512), packed, DType::f32, {.bias = bias.view()});
    for (int64_t i = 0; i < outputs; ++i) {
      const double up = sums.get(0, outputs + i);
      const double exact = exact_gate(gate, sums.get(0, i), up);
      ASSERT_NEAR(y.get(0, i), exact, 2e-6 * (std::abs(exact) + std::abs(up) + 1))
          << "activation " << static_cast<int>(activation) << " of " << gates[i];
    }
  }
}

TEST_P(Gates, NanStaysInItsRow) {
  for (const GateActivation activation : activations) {
    const PackedMatrix packed = target().pack(random_matrix({64, 512}, 3), {.gate = Gate{.activation = activation}});
    for (const int64_t m : {3, 40}) {
      HostArray x = gaussian(DType::f16, m, 512, 3);
      x.set(1, 77, std::nan(""));
      const HostArray y = multiply(x, packed, DType::f16);
      for (int64_t at = 0; at < m * 32; ++at) ASSERT_EQ(std::isnan(y.get(at / 32, at % 32)), at / 32 == 1) << at;
    }
  }
}

CONFORMANCE_SUITE(GatedPacking, every_device());

TEST_P(GatedPacking, KeepsTheRowsInTheirOrder) {
  for (const GateRows rows : {GateRows::halves, GateRows::interleaved}) {
    for (const MatrixFormat& format :
         {MatrixFormat{.n = 70, .k = 300, .zero_points = true, .act_order = true}, q4_k.of_shape(34, 512)}) {
      const QuantizedMatrix matrix = random_matrix(format, 4);
      const PackedMatrix packed = target().pack(matrix, {.gate = Gate{rows}});
      EXPECT_EQ(packed.outputs(), format.n / 2);
      EXPECT_TRUE(passes(check_lossless(matrix, packed))) << describe(format);
      const HostArray x = gaussian(DType::f16, 2, format.k, 4);
      EXPECT_TRUE(same_bits(multiply(x, attach(device(), packed.descriptor(), packed.blob()), DType::f32),
                            multiply(x, packed, DType::f32)));
    }
  }
}

TEST_P(GatedPacking, RefusesWhatAGateCannotMean) {
  const QuantizedMatrix matrix = random_matrix({8, 512}, 5);
  const auto packing = [&](const Gate& gate) { return [&, gate] { target().pack(matrix, {.gate = gate}); }; };
  EXPECT_TRUE(refuses([&] { target().pack(matrix.slice_n(0, 7), {.gate = Gate{}}); }, "even number"));
  EXPECT_TRUE(refuses(packing({GateRows{}}), "the gate's rows are 0"));
  EXPECT_TRUE(refuses(packing({.activation = GateActivation{9}}), "the gate's activation is 9"));
  EXPECT_TRUE(refuses(packing({.activation = GateActivation::clamped_swiglu, .limit = 0}), "limit of 0"));
  EXPECT_TRUE(refuses(packing({.limit = 10}), "only the clamped SwiGLU"));
  EXPECT_TRUE(refuses([&] { packed_bytes(matrix.slice_n(0, 7), device(), {.gate = Gate{}}); }, "even number"));

  const PackedMatrix packed = target().pack(matrix, {.gate = Gate{}});
  const DeviceArray x(device(), DType::f16, 1, 512);
  const DeviceArray y(device(), DType::f16, 1, 4);
  const DeviceArray wide(device(), DType::f16, 1, 8);
  EXPECT_TRUE(refuses([&] { matmul(x.view(), packed, wide.view()); }, "1 x 4"));
  EXPECT_TRUE(refuses([&] { matmul(x.view(), packed, y.view(), {.beta = 1, .c = y.view()}); }, "takes no c"));
}

}  // namespace
}  // namespace nybble::conformance
