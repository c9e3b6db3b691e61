// What only the CPU has: a choice of activations, threads, and memory of its own.
#include <sys/wait.h>
#include <unistd.h>
#include <nybble/unstable.hpp>

#include <cfenv>
#include <cmath>
#include <thread>

#include "conformance/product.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

constexpr auto all_activations = {Activations::int16, Activations::int8, Activations::f32};

CONFORMANCE_SUITE(Cpu, every_kernel(Backend::cpu));

double error_with(Activations activations, const HostArray& x, const QuantizedMatrix& w, const PackedMatrix& packed) {
  return relative_error(multiply(x, packed, DType::f32, {.activations = activations}), exact_product(x, w));
}

// Thirty-one tokens take a pass of every size.
TEST_P(Cpu, EachChoiceOfActivationsHasItsError) {
  std::vector<MatrixFormat> formats{{.n = 70, .k = 1100, .zero_points = true},
                                    {.n = 64, .k = 600, .group_size = 48, .act_order = true}};
  for (const NamedFormat& named : named_formats) formats.push_back(named.of_shape(70, 1100));
  for (const MatrixFormat& format : formats) {
    const QuantizedMatrix matrix = random_matrix(format, 1);
    const PackedMatrix packed = target().pack(matrix);
    const HostArray x = gaussian(DType::f32, 31, format.k, 1);
    EXPECT_LE(error_with(Activations::f32, x, matrix, packed), 5e-7) << describe(format);
    EXPECT_LE(error_with(Activations::int16, x, matrix, packed), 3e-5) << describe(format);
    EXPECT_LE(error_with(Activations::int8, x, matrix, packed), 7e-3) << describe(format);
  }
}

// An outlier coarsens the other 31 inputs of its block, by no more than 1e-4 of its own share of the product.
TEST_P(Cpu, Int16BearsAnOutlierInEveryBlock) {
  const QuantizedMatrix matrix = random_matrix({.n = 256, .k = 256}, 2);
  for (const double factor : {1e2, 1e3, 1e4, 1e6}) {
    HostArray x = gaussian(DType::f32, 16, matrix.k(), 2);
    for (int64_t row = 0; row < x.rows(); ++row) {
      for (int64_t input = row; input < matrix.k(); input += 32) x.set(row, input, factor * x.get(row, input));
    }
    EXPECT_LE(error_with(Activations::int16, x, matrix, target().pack(matrix)), f32_error) << factor;
  }
}

// The promise for any x, tried where it matters: with outliers whose own weights are 0, so that only their harm shows.
TEST_P(Cpu, Int16MovesNoInputByMoreThanHalfAStep) {
  constexpr int64_t k = 64;
  MatrixData data = random_matrix_data({.n = k, .k = k}, 2);
  std::ranges::fill(data.codes, 0x88);
  for (int64_t row = 0; row < k; ++row) data.codes[(row * k + row) / 2] = row % 2 == 0 ? 0x89 : 0x98;
  data.scales.fill(1);
  const PackedMatrix identity = target().pack(data.matrix());
  for (const double outlier : {5.0, 1e2, 1e4, 1e7}) {
    HostArray x = gaussian(DType::f32, 50, k, 2);
    for (int64_t row = 0; row < x.rows(); ++row) x.set(row, row % 32, outlier);
    const HostArray y = multiply(x, identity, DType::f32);
    for (int64_t row = 0; row < x.rows(); ++row) {
      for (int64_t input = 0; input < k; ++input) {
        ASSERT_NEAR(y.get(row, input), x.get(row, input), 1.6e-5 * (input < 32 ? outlier : 5)) << row << ", " << input;
      }
    }
  }
}

TEST_P(Cpu, NoSumOfWideCodesSaturates) {
  for (const int bits : {5, 6, 8}) {
    for (const uint8_t bytes : {0x00, 0xff}) {
      MatrixData data = random_matrix_data({.n = 32, .k = 64, .code_bits = bits}, 3);
      std::ranges::fill(data.codes, bytes);
      const QuantizedMatrix matrix = data.matrix();
      HostArray x(DType::f32, 18, matrix.k());
      for (int64_t i = 0; i < x.rows() * matrix.k(); ++i) x.set(i % x.rows(), i / x.rows(), i % 2 == 0 ? 0.7 : -0.7);
      for (const Activations activations : all_activations) {
        EXPECT_LE(error_with(activations, x, matrix, target().pack(matrix)), 1e-6) << bits;
      }
    }
  }
}

// The largest products that a block can have, which narrow sums must hold.
TEST_P(Cpu, NoSumSaturates) {
  for (const Levels levels : {Levels::integers, Levels::table}) {
    MatrixData data = random_matrix_data({.n = 32, .k = 64, .levels = levels}, 3);
    std::ranges::fill(data.codes, 0xff);
    data.scales.fill(1);
    for (const float level : {127.0F, -127.0F}) {
      std::ranges::fill(data.table, level);
      const QuantizedMatrix matrix = data.matrix();
      HostArray x(DType::f32, 18, matrix.k());
      for (int64_t i = 0; i < x.rows() * matrix.k(); ++i) x.set(i % x.rows(), i / x.rows(), i % 2 == 0 ? 0.7 : -0.7);
      for (const Activations activations : all_activations) {
        EXPECT_LE(error_with(activations, x, matrix, target().pack(matrix)), 1e-6) << level;
      }
    }
  }
}

TEST_P(Cpu, AnyRoundingModeGivesAProduct) {
  const QuantizedMatrix matrix = random_matrix({.n = 64, .k = 4096}, 3);
  const PackedMatrix packed = target().pack(matrix);
  const HostArray x = gaussian(DType::f32, 4, matrix.k(), 3);
  const HostArray exact = exact_product(x, matrix);
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    for (const auto& [activations, bound] : {std::pair{Activations::int16, f32_error}, {Activations::int8, 2e-2}}) {
      std::fesetround(mode);
      const HostArray y = multiply(x, packed, DType::f32, {.threads = {1}, .activations = activations});
      std::fesetround(FE_TONEAREST);
      EXPECT_LE(relative_error(y, exact), bound) << mode;
    }
  }
}

TEST_P(Cpu, TheSizeOfATableDoesNotMatter) {
  for (const auto& [level, scale, value] : {std::tuple{-127.0F, 0x1p-14, 0x1p127}, {0x3p-60F, 0x1p60, 0x1p-70}}) {
    MatrixData data = random_matrix_data({.n = 32, .k = 32, .scale_type = DType::f32, .levels = Levels::table}, 3);
    std::ranges::fill(data.table, level);
    data.scales.fill(scale);
    HostArray x(DType::f32, 1, 32);
    x.fill(value);
    for (const Activations activations : all_activations) {
      EXPECT_EQ(multiply(x, target().pack(data.matrix()), DType::f32, {.activations = activations}).get(0, 0),
                32 * level * scale * value);
    }
  }
}

TEST_P(Cpu, RowsStayApartWithAnyActivations) {
  const PackedMatrix packed = target().pack(random_matrix(q4_k.of_shape(40, 768), 4));
  HostArray x = gaussian(DType::f32, 79, packed.k(), 4);
  x.set(3, 100, NAN);
  x.set(70, 767, -HUGE_VAL);
  for (const Activations activations : all_activations) {
    const HostArray y = multiply(x, packed, DType::f32, {.activations = activations});
    for (int64_t row = 0; row < x.rows(); ++row) {
      const HostArray alone =
          multiply(x.select_rows(std::array{row}), packed, DType::f32, {.activations = activations});
      if (row == 3 || row == 70) {
        for (int64_t output = 0; output < packed.n(); ++output) ASSERT_FALSE(std::isfinite(y.get(row, output)));
      } else {
        ASSERT_TRUE(same_bits(alone, y.select_rows(std::array{row}))) << row;
      }
    }
  }
}

// With AMX, the first 32 rows go through other instructions than a row alone.
TEST_P(Cpu, NoFormatsBitsDependOnTheBatch) {
  for (const NamedFormat& named : named_formats) {
    const PackedMatrix packed = target().pack(random_matrix(named.of_shape(40, 600), 4));
    const HostArray x = gaussian(DType::f32, 33, packed.k(), 4);
    for (const Activations activations : all_activations) {
      const HostArray y = multiply(x, packed, DType::f32, {.activations = activations});
      const std::array<int64_t, 4> rows{0, 15, 20, 32};
      EXPECT_TRUE(same_bits(multiply(x.select_rows(rows), packed, DType::f32, {.activations = activations}),
                            y.select_rows(rows)))
          << named.name;
    }
  }
}

#ifdef __x86_64__
TEST(Amx, LeavesTheCallersShapesOfRegisters) {
  if (unstable::kernels(Device("cpu")).front() != "amx") GTEST_SKIP() << "this processor has no AMX";
  using Shapes = std::array<uint8_t, 64>;
  const Shapes none{};
  Shapes one_register{1};
  one_register[16] = 12;  // bytes in a row
  one_register[48] = 5;   // rows
  const PackedMatrix packed = pack(random_matrix({.n = 32, .k = 64}, 4), Device("cpu"));
  for (const Shapes& before : {one_register, none}) {
    asm volatile("ldtilecfg %0" : : "m"(before) : "memory");
    multiply(gaussian(DType::f32, 16, 64, 4), packed, DType::f32, {.threads = {1}});
    Shapes after{};
    asm volatile("sttilecfg %0" : "=m"(after) : : "memory");
    EXPECT_EQ(after, before);
  }
}
#endif

// A pool that steals work may have the waiting thread begin another product.
TEST_P(Cpu, AProductMayBeginInsideAnother) {
  struct Inner {
    PackedMatrix packed;
    HostArray x;
  };
  Inner inner{target().pack(random_matrix({.n = 512, .k = 1024}, 5)), gaussian(DType::f32, 8, 1024, 6)};
  const nybble_parallel_for interrupt = [](void* context, int64_t tasks, nybble_task task, void* argument) {
    const Inner& other = *static_cast<Inner*>(context);
    multiply(other.x, other.packed, DType::f32, {.threads = {1}});
    for (int64_t i = 0; i < tasks; ++i) task(argument, i);
  };
  const HostArray x = gaussian(DType::f32, 8, 1024, 5);
  const HostArray undisturbed = multiply(x, inner.packed, DType::f32);
  EXPECT_TRUE(same_bits(multiply(x, inner.packed, DType::f32, {.threads = {2, interrupt, &inner}}), undisturbed));
}

TEST_P(Cpu, MultipliesAsAThreadEnds) {
  const PackedMatrix packed = target().pack(random_matrix({.n = 32, .k = 4096}, 6));
  const HostArray x = gaussian(DType::f32, 64, packed.k(), 6);
  const HostArray wanted = multiply(x, packed, DType::f32);
  const auto check = [&](void*) { EXPECT_TRUE(same_bits(multiply(x, packed, DType::f32, {.threads = {1}}), wanted)); };
  std::thread([&] {
    thread_local const std::shared_ptr<void> destroyed_last(nullptr, check);
    check(nullptr);
  }).join();
}

TEST_P(Cpu, MultipliesInAForkedChild) {
  const PackedMatrix packed = target().pack(random_matrix({.n = 512, .k = 1024}, 6));
  const HostArray x = gaussian(DType::f32, 8, packed.k(), 6);
  const HostArray wanted = multiply(x, packed, DType::f32, {.threads = {2}});
  const HostArray y(DType::f32, x.rows(), packed.n());
  const auto in_a_child = [](const auto& body) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(body() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  };
  const auto multiplies = [&] {
    matmul(x.view(), packed, y.view(), {.threads = {2}});
    return y == wanted;
  };
  EXPECT_TRUE(in_a_child([&] { return multiplies() && in_a_child(multiplies) && multiplies(); }));
}

TEST_P(Cpu, OnlyATinyProductStaysOnOneThread) {
  const auto workers_for = [](int64_t size) {
    int64_t workers = 1;
    const nybble_parallel_for count = [](void* context, int64_t tasks, nybble_task task, void* argument) {
      *static_cast<int64_t*>(context) = tasks;
      for (int64_t i = 0; i < tasks; ++i) task(argument, i);
    };
    const PackedMatrix packed = target().pack(random_matrix({.n = size, .k = size}, 7));
    multiply(gaussian(DType::f32, 1, size, 7), packed, DType::f32, {.threads = {4, count, &workers}});
    return workers;
  };
  EXPECT_EQ(workers_for(256), 1);
  EXPECT_EQ(workers_for(576), 4);  // a layer of a model of 135M parameters
}

TEST_P(Cpu, SaysWhichActivationsItTakes) {
  const auto plan = [](const NamedFormat& named, Levels levels) {
    MatrixFormat format = named.of_shape(8, 64);
    format.levels = levels;
    const HostArray x(DType::f32, 1, 64);
    const HostArray y(DType::f32, 1, 8);
    return unstable::plan(x.view(), target().pack(random_matrix(format, 8)), y.view());
  };
  EXPECT_EQ(plan(mxfp4, Levels::table), target().kernel + (target().kernel == "portable" ? " (f32)" : " (int16)"));
  EXPECT_EQ(plan(mxfp4, Levels::f32_table), target().kernel + " (f32)");
}

}  // namespace
}  // namespace nybble::conformance
