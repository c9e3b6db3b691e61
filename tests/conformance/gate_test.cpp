// The gated epilogue on dense matrices.
#include <cmath>
#include <limits>

#include "conformance/product.hpp"
#include "core/refusal.hpp"
#include "harness/experts.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

constexpr auto activations = {GateActivation::silu, GateActivation::gelu, GateActivation::gelu_tanh,
                              GateActivation::clamped_swiglu, GateActivation::squared_relu};
constexpr auto ungated_activations = {GateActivation::silu, GateActivation::gelu, GateActivation::gelu_tanh,
                                      GateActivation::squared_relu};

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

TEST_P(Gates, UngatedMatricesKeepEveryColumn) {
  Random random(2);
  for (const MatrixFormat& form : {MatrixFormat{.k = 512},
                                   {.k = 300, .zero_points = true, .act_order = true},
                                   q4_k.of_shape(0, 512),
                                   mxfp4.of_shape(0, 288)}) {
    for (const int64_t m : {1, 5, 16, 37, 150}) {
      MatrixFormat format = form;
      format.n = random.pick<int64_t>({1, 7, 48, 128, 167});
      const DType x_type = random.pick(kernel_types);
      EXPECT_TRUE(computes(target(), format,
                           {.kind = {m, x_type, random.one_in(3) ? DType::f32 : x_type, random.one_in(5)},
                            .y_place = random.one_in(2) ? Placement{} : Placement{format.n + 3, 1},
                            .alpha = random.pick({1.0F, -1.5F}),
                            .bias_type = random.one_in(2) ? std::optional(random.pick(kernel_types)) : std::nullopt,
                            .gate = Gate{GateRows::ungated, random.pick(ungated_activations)},
                            .seed = random.bits()}));
    }
  }
}

std::vector<double> sums_of_every_size() {
  std::vector<double> sums{-3e38, -1e20, -1e4, -200, -90, 90, 200, 1e4, 1e20, 1e38};
  for (int i = -400; i <= 400; ++i) sums.push_back(i / 32.0);
  return sums;
}

// Beyond f32, the result is infinite.
testing::AssertionResult is_near(double got, double exact, double tolerance) {
  const bool overflows = std::abs(exact) > std::numeric_limits<float>::max();
  return testing::AssertionResult(overflows ? std::isinf(got) && got * exact > 0 : std::abs(got - exact) <= tolerance)
         << got << " is not within " << tolerance << " of " << exact;
}

// With x at 0, the sums are the bias.
HostArray activate(const Target& target, GateActivation activation, const std::vector<double>& sums, int64_t m) {
  const DeviceArray bias(target.device, HostArray(DType::f32, {sums.data(), DType::f64, 1, std::ssize(sums)}));
  const PackedMatrix packed =
      target.pack(random_matrix({std::ssize(sums), 512}, 2), {.gate = Gate{GateRows::ungated, activation}});
  return multiply(HostArray(DType::bf16, m, 512), packed, DType::f32, {.bias = bias.view()});
}

TEST_P(Gates, UngatedActivationsFollowTheirDefinitionsEverywhere) {
  const std::vector<double> sums = sums_of_every_size();
  for (const GateActivation activation : ungated_activations) {
    const HostArray y = activate(target(), activation, sums, 1);
    for (int64_t i = 0; i < y.columns(); ++i) {
      const double exact = exact_gate({GateRows::ungated, activation}, static_cast<float>(sums[i]), 0);
      ASSERT_TRUE(is_near(y.get(0, i), exact, 2e-6 * (std::abs(exact) + 1)))
          << "activation " << static_cast<int>(activation) << " of " << sums[i];
    }
  }
}

// f32 holds each of these squares.
TEST_P(Gates, SquaredReluIsExact) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  std::vector<double> sums{std::nan(""), infinity, -infinity, -3e38, 0};
  for (int exponent = -60; exponent <= 60; ++exponent) {
    for (const double sign : {-1, 1}) sums.push_back(sign * std::ldexp(1 + 0x1p-11, exponent));
  }
  for (const int64_t m : {1, 40}) {
    const HostArray y = activate(target(), GateActivation::squared_relu, sums, m);
    EXPECT_TRUE(std::isnan(y.get(m - 1, 0)));
    for (int64_t i = 1; i < y.columns(); ++i)
      ASSERT_EQ(y.get(m - 1, i), sums[i] > 0 ? sums[i] * sums[i] : 0) << sums[i];
  }
}

TEST_P(Gates, FollowTheirDefinitionsEverywhere) {
  const std::vector<double> gates = sums_of_every_size();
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
      ASSERT_TRUE(is_near(y.get(0, i), exact, 2e-6 * (std::abs(exact) + std::abs(up) + 1)))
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

TEST_P(GatedPacking, AnUngatedMatrixKeepsItsRowsAndItsActivation) {
  const QuantizedMatrix matrix = random_matrix({.n = 35, .k = 300, .zero_points = true, .act_order = true}, 4);
  const Gate gate{GateRows::ungated, GateActivation::squared_relu};
  const PackedMatrix packed = target().pack(matrix, {.gate = gate});
  EXPECT_EQ(packed.outputs(), 35);
  EXPECT_TRUE(passes(check_lossless(matrix, packed)));
  const PackedMatrix attached = attach(device(), packed.descriptor(), packed.blob());
  EXPECT_TRUE(computes(matrix, attached, {.gate = gate}));
  EXPECT_TRUE(attached.has_activation());
  EXPECT_FALSE(target().pack(matrix).has_activation());

  const DeviceArray x(device(), DType::f16, 1, 300);
  const DeviceArray y(device(), DType::f16, 1, 35);
  EXPECT_TRUE(refuses([&] { matmul(x.view(), packed, y.view(), {.beta = 1, .c = y.view()}); }, "takes no c"));
}

TEST_P(GatedPacking, RefusesWhatAGateCannotMean) {
  const QuantizedMatrix matrix = random_matrix({8, 512}, 5);
  const auto packing = [&](const Gate& gate) { return [&, gate] { target().pack(matrix, {.gate = gate}); }; };
  EXPECT_TRUE(refuses([&] { target().pack(matrix.slice_n(0, 7), {.gate = Gate{}}); }, "even number"));
  EXPECT_TRUE(refuses(packing({GateRows{}}), "the gate's rows are 0"));
  EXPECT_TRUE(refuses(packing({.activation = GateActivation{9}}), "the gate's activation is 9"));
  EXPECT_TRUE(refuses(packing({.activation = GateActivation::clamped_swiglu, .limit = 0}), "limit of 0"));
  EXPECT_TRUE(refuses(packing({GateRows::ungated, GateActivation::clamped_swiglu}), "cannot be ungated"));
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
