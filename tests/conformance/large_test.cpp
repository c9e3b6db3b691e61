// Layers of real size, and indices past 32 bits.
#include <unistd.h>

#include <array>
#include <future>

#include "conformance/product.hpp"
#include "core/refusal.hpp"

namespace nybble::conformance {
namespace {

constexpr int64_t two_to_31 = int64_t{1} << 31;
constexpr size_t gibibyte = size_t{1} << 30;
constexpr bool sanitized = NYBBLE_SANITIZED != 0;

// An f16 matrix of several gigabytes, of which only a few rows are ever written or read.
class SparseArray {
 public:
  SparseArray(const Device& device, int64_t rows, int64_t columns, int64_t row_stride)
      : buffer_(device, ((rows - 1) * row_stride + columns) * size_of(DType::f16)),
        view_{buffer_.data(), DType::f16, rows, columns, row_stride} {}

  const View& view() const { return view_; }

  void write(std::span<const int64_t> rows, const HostArray& values) {
    for (int64_t i = 0; i < values.rows(); ++i) {
      buffer_.write(values.row(i).data(), values.row_bytes(), offset_of(rows[i]));
    }
  }
  HostArray read(std::span<const int64_t> rows) const {
    HostArray values(DType::f16, std::ssize(rows), view_.columns);
    for (int64_t i = 0; i < values.rows(); ++i) {
      buffer_.read(values.row(i).data(), values.row_bytes(), offset_of(rows[i]));
    }
    return values;
  }

 private:
  size_t offset_of(int64_t row) const { return row * view_.row_stride * size_of(DType::f16); }

  Buffer buffer_;
  View view_;
};

// Checks the first, middle and last rows of y += x * w^T. The others hold anything, which must not matter.
void expect_sparse_product(const Target& target, const MatrixFormat& format, int64_t m, int64_t x_stride,
                           int64_t y_stride) {
  const QuantizedMatrix matrix = random_matrix(format, 1);
  const PackedMatrix packed = target.pack(matrix);
  const std::array<int64_t, 3> rows{0, m / 2, m - 1};
  const HostArray x_rows = gaussian(DType::f16, 3, format.k, 1);
  const HostArray c_rows = gaussian(DType::f16, 3, format.n, 2);
  SparseArray x(target.device, m, format.k, x_stride);
  SparseArray y(target.device, m, format.n, y_stride);
  x.write(rows, x_rows);
  y.write(rows, c_rows);
  matmul(x.view(), packed, y.view(), {.beta = 1, .c = y.view()});

  Expected expected(x_rows, matrix, {m});
  expected.add(1, c_rows);
  EXPECT_TRUE(expected.matches(y.read(rows))) << "M = " << m << ", strides " << x_stride << " and " << y_stride;
}

// Why billions of elements cannot be worked through here; empty if they can.
std::string obstacle_to_billions(const Device& device) {
  if (sanitized) return "billions of elements take too long under the host's sanitizers";
  if (static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) < 12 * gibibyte) {
    return "the host has under 12 GiB of memory";
  }
  try {
    const Buffer trial(device, 6 * gibibyte);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

#define SKIP_UNLESS_BILLIONS_FIT() \
  if (const std::string obstacle = obstacle_to_billions(device()); !obstacle.empty()) GTEST_SKIP() << obstacle

CONFORMANCE_SUITE(Large, every_kernel());

// A device's kernels for a processor are one text, with the same indices, and each would take its own minute.
std::vector<Target> every_way_of_indexing() {
  std::vector<Target> targets = every_kernel();
  std::erase_if(targets, [](const Target& target) { return target.forced && target.on_processor(); });
  return targets;
}

CONFORMANCE_SUITE(LargeIndices, every_way_of_indexing());

// These go through a device's kernels themselves, so as to make and pack their matrices once.
CONFORMANCE_SUITE(LargeMatrices, every_device());

TEST_P(Large, RowsFarApart) {
  SKIP_UNLESS_BILLIONS_FIT();
  for (const int64_t m : {3, 16, 200}) {
    const int64_t aligned = (two_to_31 / (m - 1) / 8 + 1) * 8;
    expect_sparse_product(target(), {40, 256}, m, aligned, 40);
    expect_sparse_product(target(), {40, 256}, m, aligned + 1, 40);
    expect_sparse_product(target(), {40, 256}, m, 256, aligned);
  }
}

// More passes over the weights than one grid has room for.
TEST_P(Large, OverAMillionRows) { expect_sparse_product(target(), {3, 16}, 1'100'003, 16, 3); }

TEST_P(LargeIndices, XPast2To31Elements) {
  SKIP_UNLESS_BILLIONS_FIT();
  constexpr int64_t k = 1 << 16;
  expect_sparse_product(target(), {3, k}, two_to_31 / k + 3, k, 3);
}

TEST_P(LargeIndices, YPast2To31Elements) {
  SKIP_UNLESS_BILLIONS_FIT();
  constexpr int64_t n = 1 << 17;
  expect_sparse_product(target(), {n, 2}, two_to_31 / n + 3, 8, n);
}

TEST_P(LargeMatrices, WeightsPast2To31Elements) {
  SKIP_UNLESS_BILLIONS_FIT();
  constexpr int64_t k = 1 << 15;
  constexpr int64_t checked = 35;
  constexpr int64_t n = two_to_31 / k + checked;
  const QuantizedMatrix matrix = random_matrix({.n = n, .k = k, .zero_points = true}, 3);
  const QuantizedMatrix last_rows = matrix.slice_n(n - checked, n);
  const PackedMatrix packed = target().pack(matrix);

  const HostArray x = gaussian(DType::f16, 1, k, 3);
  const Expected expected(x, last_rows, {});
  for (const Target& kernel : kernels_of(device())) {
    const HostArray y = multiply(x, kernel.adopt(packed), DType::f32);
    const View last_outputs{y.bytes().last(checked * sizeof(float)).data(), DType::f32, 1, checked};
    EXPECT_TRUE(expected.matches(HostArray(DType::f32, last_outputs))) << kernel;
  }

  const SparseArray weights(device(), n, k, k);
  packed.dequantize(weights.view());
  const HostArray last_row(DType::f16, 1, k);
  matrix.slice_n(n - 1, n).dequantize(last_row.view());
  EXPECT_TRUE(same_bits(weights.read(std::array{n - 1}), last_row));
}

TEST_P(LargeMatrices, LayersOfRealModels) {
  for (const MatrixFormat& format : {MatrixFormat{4096, 4096, 128, DType::bf16},
                                     {14336, 4096, 32},
                                     {4096, 14336, 128, DType::f16, true},
                                     {1024, 8192, 64, DType::f16, true, false, true}}) {
    const QuantizedMatrix matrix = random_matrix(format, 4);
    const PackedMatrix packed = target().pack(matrix);
    const DType type = format.scale_type;
    const HostArray x = gaussian(type, 9, format.k, 4);
    const HostArray exact = exact_product(x, matrix);
    const std::array<int64_t, 1> first{0};
    const HostArray many = gaussian(type, target().on_processor() ? 17 : 1100, format.k, 5);
    for (const Target& kernel : kernels_of(device())) {
      const PackedMatrix w = kernel.adopt(packed);
      const Accuracy all = measure_accuracy(multiply(x, w, type), exact, {9, type, type});
      const Accuracy one =
          measure_accuracy(multiply(x.select_rows(first), w, type), exact.select_rows(first), {1, type, type});
      EXPECT_LE(all.error, all.bound) << kernel << ": " << describe(format);
      const Accuracy batch = sample_accuracy(many, matrix, multiply(many, w, type));
      EXPECT_LE(batch.error, batch.bound) << kernel << ": " << describe(format);
      EXPECT_LE(one.error, one.bound) << kernel << ": " << describe(format);
    }
  }
}

// Tensor cores truncate as they add, which a long sum shows.
TEST_P(Large, AccurateOverALongK) {
  for (const int64_t k : {1 << 17, 1 << 19}) {
    const QuantizedMatrix matrix = random_matrix({64, k}, 5);
    const PackedMatrix packed = target().pack(matrix);
    for (const DType type : {DType::f16, DType::f32}) {
      EXPECT_TRUE(passes(check_accuracy(matrix, packed, {32, type, type, true})))
          << "K = " << k << ", " << name_of(type);
    }
  }
}

TEST_P(Large, OneMatrixOnTwoThreads) {
  const PackedMatrix packed = target().pack(random_matrix({128, 512}, 5));
  const HostArray token = gaussian(DType::f16, 1, 512, 5);
  const HostArray prompt = gaussian(DType::f16, 4096, 512, 6);
  const HostArray token_alone = multiply(token, packed, DType::f32);
  const HostArray prompt_alone = multiply(prompt, packed, DType::f32);

  auto long_call = std::async(std::launch::async, [&] { return multiply(prompt, packed, DType::f32); });
  do {
    ASSERT_TRUE(same_bits(multiply(token, packed, DType::f32), token_alone));
  } while (long_call.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  EXPECT_TRUE(same_bits(long_call.get(), prompt_alone));
}

TEST_P(LargeMatrices, WorkGoesOnAfterAFailedAllocation) {
  if (sanitized) GTEST_SKIP() << "AddressSanitizer ends the process when an allocation fails";
  EXPECT_TRUE(test::refuses([] { Buffer(device(), size_t{1} << 60); }, "memory", NYBBLE_OUT_OF_MEMORY));
  EXPECT_TRUE(computes(target(), {20, 200}, {}));
}

}  // namespace
}  // namespace nybble::conformance
