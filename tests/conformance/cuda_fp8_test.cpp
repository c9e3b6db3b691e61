// The GEMM with FP8 activations. Its promised error would hide a lost term, so most of these tests choose numbers that
// E4M3 holds exactly.
#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include <cmath>
#include <limits>

#include "conformance/families.hpp"
#include "conformance/routed.hpp"
#include "core/refusal.hpp"

namespace nybble::conformance {
namespace {

// What the short sums of FP8 tensor cores may add, where terms have either sign.
constexpr double summing_error = 2e-3;

class Fp8Target : public TargetTest {
 protected:
  void SetUp() override {
    const PackedMatrix w = target().pack(random_matrix({32, 128}, 0));
    if (unstable::routed_plan(w, 2, 1, DType::f16, {.batch_invariant = true, .activations = Activations::fp8})
            .find("fp8") == std::string::npos) {
      GTEST_SKIP() << "this GPU, or this build for it, has no FP8";
    }
  }

  static std::string plan_with(const std::string& settings) { return target().kernel + " fp8=1 " + settings; }
  static PackedMatrix forced(const QuantizedMatrix& matrix, const std::string& settings = "",
                             const std::optional<Gate>& gate = {}) {
    return unstable::force(pack(matrix, device(), {.gate = gate}), plan_with(settings));
  }

  static std::vector<int> blocks_m(bool sorted, int code_bits = 4) {
    if (target().kernel != "hopper") return {64};
    if (sorted) return {128};
    return code_bits > 4 ? std::vector{256} : std::vector{128, 144, 192, 256};
  }
};

using CudaFp8 = Fp8Target;
using CudaLargeFp8 = Fp8Target;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaFp8);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaLargeFp8);
INSTANTIATE_TEST_SUITE_P(, CudaFp8, testing::ValuesIn(tensor_core_kernels()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, CudaLargeFp8, testing::ValuesIn(tensor_core_kernels()), testing::PrintToStringParamName());

HostArray multiply_in_fp8(const HostArray& x, const PackedMatrix& w, DType y_type = DType::f32) {
  return multiply(x, w, y_type, {.activations = Activations::fp8});
}

// Whole numbers up to 7, times a power of two for each row.
HostArray exact_x(DType type, int64_t m, int64_t k, Random& random) {
  std::vector<float> values(m * k);
  for (int64_t row = 0; row < m; ++row) {
    const float unit = std::ldexp(1.0F, static_cast<int>(random.between(-6, 3)));
    for (int64_t i = 0; i < k; ++i) values[row * k + i] = unit * static_cast<float>(random.between(-7, 7));
    values[row * k + random.between(0, k - 1)] = 7 * unit;
  }
  return {type, {values.data(), DType::f32, m, k}};
}

// Nibbles whose scales differ only by powers of two within a row.
QuantizedMatrix exact_matrix(const MatrixFormat& format, Random& random) {
  MatrixData data = random_matrix_data(format, random.bits());
  for (int64_t row = 0; row < data.scales.rows(); ++row) {
    const double first = data.scales.get(row, 0);
    for (int64_t group = 1; group < data.scales.columns(); ++group)
      data.scales.set(row, group, first * random.pick({1, -1, 2, 4}));
  }
  return data.matrix();
}

testing::AssertionResult rows_are_within(double bound, const HostArray& y, const HostArray& exact) {
  for (int64_t row = 0; row < y.rows(); ++row) {
    const double error = relative_error(y.select_rows(std::array{row}), exact.select_rows(std::array{row}));
    if (!(error <= bound)) return testing::AssertionFailure() << "row " << row << " has an error of " << error;
  }
  return testing::AssertionSuccess();
}

HostArray identity(int64_t k) {
  HostArray x(DType::bf16, k, k);
  for (int64_t i = 0; i < k; ++i) x.set(i, i, 1);
  return x;
}

// `y` is w transposed. Each weight may be rounded to four bits, after its group's numbers were to seven or more.
testing::AssertionResult has_each_weight(const HostArray& y, const QuantizedMatrix& matrix) {
  const HostArray weights(DType::f32, matrix.n(), matrix.k());
  matrix.dequantize(weights.view());
  const std::vector<double> got = y.values();
  for (int64_t row = 0; row < matrix.n(); ++row) {
    const std::vector<double> wanted = weights.select_rows(std::array{row}).values();
    const double largest = std::abs(std::ranges::max(wanted, {}, [](double value) { return std::abs(value); }));
    for (int64_t i = 0; i < matrix.k(); ++i) {
      if (std::abs(got[i * matrix.n() + row] - wanted[i]) <= 0.075 * std::abs(wanted[i]) + 0x1p-9 * largest) continue;
      return testing::AssertionFailure() << "w[" << row << ", " << i << "] is " << got[i * matrix.n() + row]
                                         << ", and not " << wanted[i];
    }
  }
  return testing::AssertionSuccess();
}

TEST_P(CudaLargeFp8, RoundsEachWeightOfEveryFormatOnceInEveryShape) {
  constexpr int64_t n = 70;
  constexpr int64_t k = 384;
  std::vector<MatrixFormat> formats = each_family(n, k);
  for (const int64_t group_size : {48, 128}) {
    for (const bool zero_points : {false, true})
      formats.push_back(
          {.n = n, .k = k, .group_size = group_size, .zero_points = zero_points, .act_order = zero_points});
  }
  const HostArray x = identity(k);
  const HostRouting routing = without_weights(random_routing(k, 1, 2, Spread::skewed, 1));
  for (const MatrixFormat& format : formats) {
    if (format.code_bits == 4 && format.zero_points && format.subscale_type != SubscaleType::none) continue;
    const QuantizedMatrix matrix = random_matrix(format, 1);
    for (const int block_m : blocks_m(false, format.code_bits)) {
      EXPECT_TRUE(has_each_weight(multiply_in_fp8(x, forced(matrix, fmt::format("block_m={}", block_m))), matrix))
          << describe(format) << "; block_m " << block_m;
    }
    Stack stack(target(), HostExperts{{matrix, matrix}});
    for (const int block_m : blocks_m(true, format.code_bits)) {
      stack.force(plan_with(fmt::format("block_m={}", block_m)));
      EXPECT_TRUE(has_each_weight(run_routed(x, stack, routing, {.activations = Activations::fp8}), matrix))
          << describe(format) << "; sorted, block_m " << block_m;
    }
  }
}

TEST_P(CudaFp8, AddsEveryTermUnderAnyPlanWithTheBitsOfItsSplit) {
  Random random(1);
  for (const int block_m : blocks_m(false)) {
    for (const int split_k : {1, 1, 2, 3}) {
      const MatrixFormat format{.n = random.between(130, 300),
                                .k = random.between(300, 3500),
                                .group_size = random.pick(group_sizes),
                                .scale_type = DType::bf16,
                                .zero_points = random.one_in(2),
                                .act_order = random.one_in(3)};
      const QuantizedMatrix matrix = exact_matrix(format, random);
      const HostArray x = exact_x(random.pick(kernel_types), random.between(1, 2 * block_m + 9), format.k, random);
      const std::string settings =
          fmt::format("block_m={} split_k={} warpgroups={} stages=2", block_m, split_k, random.between(1, 2));
      SCOPED_TRACE(describe(format) + "; " + settings);
      const HostArray y = multiply_in_fp8(x, forced(matrix, settings));
      EXPECT_TRUE(rows_are_within(summing_error, y, exact_product(x, matrix)));
      EXPECT_TRUE(same_bits(y, multiply_in_fp8(x, forced(matrix, fmt::format("split_k={}", split_k)))));
    }
  }
}

TEST_P(CudaFp8, TakesAnyShapeViewsAndEpilogue) {
  Random random(2);
  for (int i = 0; i < 40; ++i) {
    const DType y_type = random.pick(kernel_types);
    const std::optional<Gate> gate = random.pick<std::optional<Gate>>(
        {std::nullopt, std::nullopt, Gate{}, Gate{GateRows::ungated, GateActivation::squared_relu}});
    const MatrixFormat format{random.between(1, 150) * (gate || random.one_in(2) ? 2 : 1),
                              i < 4 ? i + 1 : random.between(5, 700), random.pick(group_sizes)};
    const Addend c = gate ? Addend::none : random.pick({Addend::none, Addend::y_itself, Addend::separate});
    const Call call{.kind = {random.between(1, 300), random.pick(kernel_types), y_type, true, Activations::fp8},
                    .x_place = random.pick<Placement>({{.guard_bytes = 0}, {-format.k - 3, 1}, {0}}),
                    .y_place = {.offset = random.between(0, 2)},
                    .alpha = random.pick({1.0F, -0.3F}),
                    .beta = c == Addend::none ? 0 : 0.7F,
                    .c = c,
                    .c_type = y_type,
                    .bias_type = random.one_in(2) ? std::optional(random.pick(kernel_types)) : std::nullopt,
                    .gate = gate,
                    .overlap_launches = random.one_in(2),
                    .seed = random.bits()};
    ASSERT_TRUE(computes(target(), format, call));
  }
}

TEST_P(CudaFp8, KeepsZerosAndExtremesInTheirRows) {
  Random random(3);
  const QuantizedMatrix matrix = exact_matrix({128, 1280, 128, DType::bf16}, random);
  HostArray x = exact_x(DType::bf16, 6, matrix.k(), random);
  for (int64_t i = 0; i < matrix.k(); ++i) {
    x.set(1, i, 0);
    x.set(2, i, x.get(2, i) * 0x1p112);
    x.set(3, i, x.get(3, i) * 0x1p-90);
  }
  x.set(4, 77, 0x1p40);
  EXPECT_TRUE(rows_are_within(summing_error, multiply_in_fp8(x, forced(matrix)), exact_product(x, matrix)));
}

TEST_P(CudaFp8, GivesAnyResultThatFits) {
  for (const auto& [input, scale, alpha] : {std::tuple(0x1p100, 0x1p-100, 0x1p50F), {0x1p-100, 0x1p-20, 0x1p100F}}) {
    MatrixData data = random_matrix_data({2, 256, 128, DType::f32}, 1);
    std::ranges::fill(data.codes, 0x99);
    data.scales.fill(scale);
    HostArray x(DType::bf16, 1, 256);
    x.fill(input);
    const HostArray y =
        multiply(x, forced(data.matrix()), DType::f32, {.alpha = alpha, .activations = Activations::fp8});
    EXPECT_NEAR(y.get(0, 1) / (256 * input * scale * alpha), 1, summing_error);
  }
}

TEST_P(CudaFp8, ShowsAScaleThatIsNotFinite) {
  for (const bool zero_points : {false, true}) {
    MatrixData data = random_matrix_data({4, 256, 32, DType::f16, zero_points}, 1);
    std::ranges::fill(data.codes, 0xff);
    std::ranges::fill(data.zeros, 0);
    data.scales.set(1, 2, std::numeric_limits<double>::infinity());
    data.scales.set(2, 5, std::numeric_limits<double>::quiet_NaN());
    const HostArray y = multiply_in_fp8(gaussian(DType::f16, 1, 256, 1), forced(data.matrix()));
    for (int64_t output = 0; output < 4; ++output) EXPECT_EQ(std::isfinite(y.get(0, output)), output % 3 == 0);
  }
}

TEST_P(CudaLargeFp8, KeepsLongSums) {
  Random random(4);
  for (const int64_t k : {28672, 1 << 17}) {
    const QuantizedMatrix matrix = exact_matrix({128, k, 128, DType::bf16}, random);
    const HostArray x = exact_x(DType::bf16, 3, k, random);
    const HostArray y = multiply_in_fp8(x, forced(matrix, "split_k=1"));
    EXPECT_TRUE(rows_are_within(2 * summing_error, y, exact_product(x, matrix))) << k;
    RecordProperty(fmt::format("exact_{}", k), fmt::to_string(relative_error(y, exact_product(x, matrix))));
    const CallKind kind{20, DType::bf16, DType::bf16, true, Activations::fp8};
    const QuantizedMatrix any = random_matrix({128, k}, 1);
    const Verdict verdict = check_accuracy(any, forced(any, "split_k=1"), kind);
    EXPECT_TRUE(passes(verdict));
    RecordProperty(fmt::format("gaussian_{}", k), fmt::to_string(verdict.figure));

    // The largest sum that there is, and terms of one sign.
    MatrixData data = random_matrix_data({128, k, 128, DType::bf16, true}, 1);
    data.scales.fill(0.01);
    std::ranges::fill(data.zeros, 0);
    std::fill_n(data.codes.begin(), data.codes.size() / 2, 0xff);
    HostArray positive = gaussian(DType::bf16, 2, k, 1, {.mean = 3});
    for (int64_t i = 0; i < k; ++i) positive.set(0, i, 1);
    const HostArray sums = multiply_in_fp8(positive, forced(data.matrix(), "split_k=1"));
    EXPECT_TRUE(rows_are_within(fp8_error, sums, exact_product(positive, data.matrix()))) << k;
    RecordProperty(fmt::format("positive_{}", k),
                   fmt::to_string(relative_error(sums, exact_product(positive, data.matrix()))));
  }
}

TEST_P(CudaLargeFp8, TakesMoreRowsThanItRoundsAtOnce) {
  Random random(5);
  const QuantizedMatrix matrix = exact_matrix({40, 72, 32, DType::bf16}, random);
  const HostArray x = exact_x(DType::f16, 2 * 8192 + 5, matrix.k(), random);
  EXPECT_TRUE(rows_are_within(summing_error, multiply_in_fp8(x, forced(matrix)), exact_product(x, matrix)));
}

TEST_P(CudaLargeFp8, IsChosenForAPromptIfThereIsScratch) {
  const PackedMatrix w = target().pack(random_matrix({4096, 4096}, 1));
  const DeviceArray x(device(), DType::bf16, 2048, 4096);
  const DeviceArray y(device(), DType::bf16, 2048, 4096);
  const Buffer scratch(device(), call_scratch_bytes(x.view(), w, y.view(), {.activations = Activations::fp8}));
  MatmulOptions options{.scratch = {scratch.data(), scratch.bytes()}, .activations = Activations::fp8};
  EXPECT_NE(unstable::plan(x.view(), w, y.view(), options).find("fp8"), std::string::npos);
  --options.scratch.bytes;
  EXPECT_EQ(unstable::plan(x.view(), w, y.view(), options),
            unstable::plan(x.view(), w, y.view(), {.scratch = options.scratch}));
  options.batch_invariant = true;
  EXPECT_TRUE(test::refuses([&] { matmul(x.view(), w, y.view(), options); }, "fp8 with batch_invariant needs"));
}

TEST_P(CudaFp8, AddsEveryTermOfEachPair) {
  Random random(6);
  for (const int block_m : blocks_m(true)) {
    for (int i = 0; i < 6; ++i) {
      const MatrixFormat format{.n = random.between(130, 300),
                                .k = random.between(100, 2400),
                                .group_size = random.pick(group_sizes),
                                .scale_type = DType::bf16,
                                .zero_points = random.one_in(2),
                                .act_order = i % 3 == 2};
      HostExperts experts;
      for (int expert = 0; expert < 9; ++expert) experts.matrices.push_back(exact_matrix(format, random));
      Stack w(target(), experts);
      w.force(plan_with(fmt::format("block_m={} stages=2", block_m)));
      HostRouting routing = random_routing(random.between(block_m, 2 * block_m), 2, 9, Spread::skewed, random.bits());
      routing.ids[3] = -1;
      routing.weights_on_input = i % 2 == 1;
      for (float& weight : routing.weights) weight = random.pick({0.25F, 0.5F, -1.0F});
      const HostArray x =
          exact_x(random.pick(kernel_types), i == 0 ? routing.pairs() : routing.tokens(), format.k, random);
      EXPECT_TRUE(rows_are_within(summing_error, run_routed(x, w, routing, {.activations = Activations::fp8}),
                                  exact_routed(x, w.host(), routing, DType::f32)))
          << describe(format) << "; block_m " << block_m;
    }
  }
}

TEST_P(CudaFp8, RunsABlockWhoseRowsKeepTheirBits) {
  for (const bool act_order : {false, true}) {
    const Stack gate_up(target(), {{.n = 400, .k = 520, .act_order = act_order}, 6, Gate{}, DType::bf16});
    const Stack down(target(), {{.n = 520, .k = 200, .group_size = 32, .act_order = act_order}, 6, {}, DType::f16});
    const HostRouting routing = random_routing(150, 3, 6, Spread::skewed, 1);
    for (const DType type : kernel_types) {
      const RoutedCall call{.y_type = type, .batch_invariant = true, .activations = Activations::fp8};
      HostArray x = gaussian(type, 150, 520, 1);
      HostArray y = run_block(x, gate_up, down, routing, call);
      const HostArray exact = exact_block(x, gate_up.host(), down.host(), routing, type);
      EXPECT_TRUE(is_close(y, exact, type, Activations::fp8));
      EXPECT_GT(relative_error(y, exact), fp8_error / 2);

      const std::array<int64_t, 1> one{71};
      EXPECT_TRUE(same_bits(run_block(x.select_rows(one), gate_up, down, routing.select_tokens(one), call),
                            y.select_rows(one)));
      x.set(5, 9, std::numeric_limits<double>::infinity());
      const HostArray spoilt = run_block(x, gate_up, down, routing, call);
      EXPECT_EQ(spoilt.count_not_finite(5), 520);
      EXPECT_EQ(spoilt.count_not_finite(), 520);
    }
  }
}

CONFORMANCE_SUITE(CudaE4m3, every_kernel(Backend::cuda));

// Few rows are widened to bf16, and so are all on the fallback. The scales are such that this is exact.
TEST_P(CudaE4m3, IsTakenAsXAtAnyM) {
  Random random(7);
  for (const int64_t m : {1, 7, 40, 700, 4500}) {
    for (const bool batch_invariant : {false, true}) {
      const MatrixFormat format{66, random.between(30, 300), 32, DType::bf16, false, false, random.one_in(2)};
      const QuantizedMatrix matrix = exact_matrix(format, random);
      const HostArray x = gaussian(DType::e4m3, m, format.k, 1, {.deviation = 30});
      HostArray scales(DType::f32, random.one_in(3) ? 1 : m, 1);
      for (int64_t row = 0; row < scales.rows(); ++row) scales.set(row, 0, random.pick({0.375, -0x1p-20, 5120.0}));
      const HostArray exact(DType::f64, m, format.n);
      reference_matmul(x.view(), matrix, exact.view(), {.x_scales = scales.view()});

      const PackedMatrix w = target().pack(matrix);
      const DeviceArray device_x(device(), x, random.pick<Placement>({{.row_stride = 304}, {format.k + 1, 3}}));
      const DeviceArray device_scales(device(), scales, {.row_stride = 2});
      const DeviceArray y(device(), DType::f32, m, format.n);
      MatmulOptions options{
          .batch_invariant = batch_invariant, .activations = Activations::fp8, .x_scales = device_scales.view()};
      const size_t bytes = call_scratch_bytes(device_x.view(), w, y.view(), options);
      const DeviceArray scratch(device(), DType::e4m3, 1, static_cast<int64_t>(bytes), {.offset = 1});
      options.scratch = {const_cast<void*>(scratch.view().data), bytes, scratch.view().offset};
      matmul(device_x.view(), w, y.view(), options);
      EXPECT_TRUE(rows_are_within(2 * summing_error, y.read(), exact)) << describe(format) << "; M = " << m;
      EXPECT_EQ(y.damaged_bytes_around() + scratch.damaged_bytes_around(), 0);
    }
  }
}

}  // namespace
}  // namespace nybble::conformance
