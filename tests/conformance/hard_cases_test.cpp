// Kinds of input on which 4-bit kernels are known to go wrong.
#include <nybble/unstable.hpp>

#include <algorithm>
#include <cmath>

#include "conformance/product.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

// One row, a full batch of the GEMV, the first size past it, and one that no backend may leave to its GEMV.
std::vector<CallKind> batches(DType x_type = DType::f16, DType y_type = DType::f16) {
  return {{1, x_type, y_type}, {16, x_type, y_type}, {17, x_type, y_type}, {41, x_type, y_type, true}};
}

// Every weight is scale * (code - zero).
MatrixData constant_matrix(MatrixFormat format, int code, int zero, double scale) {
  format.zero_points = true;
  MatrixData data = random_matrix_data(format, 0);
  std::ranges::fill(data.codes, code * 0x11);
  std::ranges::fill(data.zeros, zero * 0x11);
  data.scales.fill(scale);
  return data;
}

HostArray constant(DType dtype, int64_t rows, int64_t columns, double value) {
  HostArray array(dtype, rows, columns);
  array.fill(value);
  return array;
}

// With x constant, every output is exactly `y`. The callers' values make every step exact in f32.
void expect_constant(const Target& target, const MatrixData& data, DType type, double x, double y,
                     MatmulOptions options = {}) {
  const PackedMatrix packed = target.pack(data.matrix());
  for (const CallKind& kind : batches(type, type)) {
    options.batch_invariant = kind.batch_invariant;
    const HostArray result = multiply(constant(type, kind.m, packed.k(), x), packed, type, options);
    EXPECT_TRUE(same_bits(result, constant(type, kind.m, packed.n(), y)))
        << "y[0, 0] is " << result.get(0, 0) << ", not " << y << "; " << describe(data.format) << "; "
        << describe(kind);
  }
}

void expect_on_own_kernel(const Target& target, const MatrixFormat& format) {
  const QuantizedMatrix matrix = random_matrix(format, 1);
  const PackedMatrix packed = target.pack(matrix);
  for (const int64_t m : {1, 17, 70}) {
    EXPECT_TRUE(computes(matrix, packed, {.kind = {m}})) << describe(format);
    const DeviceArray x(target.device, DType::f16, m, format.k);
    const DeviceArray y(target.device, DType::f16, m, format.n);
    const std::string plan = unstable::plan(x.view(), packed, y.view());
    EXPECT_TRUE(plan.starts_with(target.kernel)) << plan;
  }
}

// Adds up the products of equal slices of K in y, as tensor parallelism would.
void expect_shards_sum_to_whole(const Target& target, const MatrixFormat& format, int64_t shards) {
  const QuantizedMatrix matrix = random_matrix(format, 2);
  const CallKind kind{3, DType::f16, DType::f32};
  const HostArray values = gaussian(kind.x_type, kind.m, format.k, 2);
  const DeviceArray x(target.device, values);
  const DeviceArray y(target.device, HostArray(kind.y_type, kind.m, format.n));
  for (int64_t shard = 0; shard < shards; ++shard) {
    const int64_t begin = format.k * shard / shards;
    const int64_t end = format.k * (shard + 1) / shards;
    const QuantizedMatrix slice = matrix.slice_k(begin, end);
    const PackedMatrix packed = target.pack(slice);
    View columns = x.view();
    columns.offset += begin * size_of(kind.x_type);
    columns.columns = end - begin;
    matmul(columns, packed, y.view(), {.beta = 1, .c = y.view()});
    EXPECT_TRUE(passes(check_lossless(slice, packed))) << describe(format) << ", shard " << shard;
  }
  EXPECT_TRUE(Expected(values, matrix, kind).matches(y.read())) << describe(format) << ", " << shards << " shards";
}

CONFORMANCE_SUITE(HardCases, every_kernel());
CONFORMANCE_SUITE(LargeHardCases, every_kernel());

TEST_P(HardCases, KIsNoMultipleOfTheTile) { expect_on_own_kernel(target(), {64, 2880, 32}); }

TEST_P(LargeHardCases, KIsNoMultipleOfTheTile) { expect_on_own_kernel(target(), {2048, 10944, 64}); }

TEST_P(HardCases, NarrowOrOddN) {
  for (const int64_t n : {1, 16, 96, 513}) {
    for (const CallKind& kind : batches()) {
      EXPECT_TRUE(computes(target(), {n, 512}, {.kind = kind, .y_place = {.row_stride = n + 1}}));
    }
  }
}

TEST_P(HardCases, ShortLastGroupOrOddGroupCount) {
  for (const MatrixFormat& format : {MatrixFormat{19, 4304, 32},
                                     {.n = 19, .k = 13696, .zero_points = true},
                                     {.n = 19, .k = 96, .group_size = 32, .zero_points = true, .signed_codes = true},
                                     {19, 2, 32},
                                     {1, 1, 32}}) {
    for (const CallKind& kind : batches()) EXPECT_TRUE(computes(target(), format, {.kind = kind}));
  }
}

TEST_P(HardCases, WideGroups) {
  for (const DType type : kernel_types) {
    expect_constant(target(), constant_matrix({4, 2048, 512}, 2, 3, 0.5), type, 1, -1024);
  }
}

TEST_P(HardCases, AShardCutsAGroup) {
  expect_shards_sum_to_whole(target(), {.n = 20, .k = 29568, .zero_points = true}, 4);
  expect_shards_sum_to_whole(target(), {.n = 20, .k = 1001, .group_size = 32}, 7);
  expect_shards_sum_to_whole(target(), {.n = 20, .k = 1001, .group_size = whole_row}, 3);
  for (const NamedFormat& named : {q5_k, q6_k, fp8}) expect_shards_sum_to_whole(target(), named.of_shape(20, 1001), 7);
}

TEST_P(HardCases, ActOrderThenSharded) {
  for (const int64_t shards : {2, 8}) {
    expect_shards_sum_to_whole(target(), {.n = 20, .k = 4096, .zero_points = true, .act_order = true}, shards);
  }
}

TEST_P(HardCases, JoinedLayersKeepTheirOwnWeights) {
  const QuantizedMatrix joined =
      join({random_matrix({37, 640, 64, DType::f16}, 1), random_matrix({5, 640, 64, DType::bf16, true}, 2),
            random_matrix({9, 640, 64, DType::f16, true, true}, 3)});
  EXPECT_TRUE(computes(joined, target().pack(joined), {.kind = {4}}));
  const QuantizedMatrix wide = join({random_matrix({.n = 5, .k = 99, .signed_codes = true, .code_bits = 6}, 4),
                                     random_matrix({.n = 9, .k = 99, .zero_points = true, .code_bits = 6}, 5)});
  EXPECT_TRUE(computes(wide, target().pack(wide), {.kind = {4}}));
}

TEST_P(HardCases, NoOverflowOfF16OnTheWay) {
  constexpr DType f16 = DType::f16;
  // The sum is 11 million until alpha brings it down.
  expect_constant(target(), constant_matrix({4, 4096, 16}, 14, 8, 448), f16, 1, 1344, {.alpha = 0x1p-13F});
  // x times a code is past f16.
  expect_constant(target(), constant_matrix({4, 4096, 128}, 15, 0, 0x1p-20), f16, 32768, 1920);
  // So is each weight.
  expect_constant(target(), constant_matrix({4, 512, 64}, 0, 15, 32768), f16, 0x1p-14, -15360);

  // A huge alpha brings a tiny sum into range.
  expect_constant(target(), constant_matrix({4, 4096, 128, DType::f32}, 15, 8, 0x1p-110), f16, 1, 28672,
                  {.alpha = 0x1p110F});

  // Each half of the row sums to 8 million, and they all but cancel.
  MatrixData halves = constant_matrix({1, 4096, 128}, 12, 8, 1024);
  for (int64_t group = 16; group < 32; ++group) halves.scales.set(0, group, group < 31 ? -1024 : -1023);
  expect_constant(target(), halves, f16, 1, 512);

  // The product is 131072 until the bias is added.
  const DeviceArray bias(device(), constant(DType::f32, 1, 4, -131000));
  expect_constant(target(), constant_matrix({4, 1024, 32}, 12, 8, 32), f16, 1, 72, {.bias = bias.view()});
}

// Every weight times x, and the result, is modest; only x times the bare codes of a group would pass f32.
TEST_P(HardCases, NoOverflowOfF32OnTheWay) {
  for (const DType type : {DType::bf16, DType::f32}) {
    expect_constant(target(), constant_matrix({4, 512, 128, DType::f32}, 15, 0, 0x1p-100), type, 0x1p120, 15 * 0x1p29);
    // A scale at the top of f32 leaves no room for any factor.
    expect_constant(target(), constant_matrix({4, 128, 128, DType::f32}, 9, 8, 0x1p126), type, 0x1p-20, 0x1p113);
    // Only alpha brings this sum of 2^134 back into range.
    expect_constant(target(), constant_matrix({4, 64, 32}, 10, 8, 1), type, 0x1p127, 0x1p124, {.alpha = 0x1p-10F});
  }
}

// A wide code's largest levels are 16 to 56 times a nibble's.
TEST_P(HardCases, WideCodesAtTheirEnds) {
  struct End {
    Levels levels;
    int bits;
    uint8_t bytes;
    double level;
  };
  for (const End& end : {End{Levels::integers, 5, 0xff, 15},
                         {Levels::integers, 6, 0, -32},
                         {Levels::integers, 8, 0xff, 127},
                         {Levels::integers, 8, 0, -128},
                         {Levels::float8, 8, 0xfe, -448},
                         {Levels::float8, 8, 1, 0x1p-9}}) {
    MatrixData data = random_matrix_data(
        {.n = 4, .k = 512, .scale_type = DType::f32, .levels = end.levels, .code_bits = end.bits}, 0);
    std::ranges::fill(data.codes, end.bytes);
    data.scales.fill(0x1p-100);
    for (const DType type : {DType::bf16, DType::f32})
      expect_constant(target(), data, type, 0x1p127, end.level * 0x1p36);
    data.scales.fill(0x1p10);
    expect_constant(target(), data, DType::f16, 0x1p-14, end.level * 32);
  }
}

TEST_P(HardCases, WideCodesRunOnTheirOwnKernel) {
  for (const NamedFormat& named : named_formats) {
    if (named.format.code_bits > 4) expect_on_own_kernel(target(), named.of_shape(40, 576));
  }
}

TEST_P(HardCases, ScalesOutsideTheRangeOfX) {
  struct Ranges {
    DType scale_type;
    double scale;
    DType x_type;
    Normal x;
  };
  for (const Ranges& ranges : {Ranges{DType::f16, 0x1p-20, DType::f16, {1000, 100}},
                               {DType::bf16, 0x1p-40, DType::f16, {1000, 100}},
                               {DType::f32, 1e9, DType::f16, {0, 1e-5F}},
                               {DType::f16, 0.01, DType::bf16, {1e5F, 1e4F}},
                               {DType::f16, 0.01, DType::f32, {0, 1e20F}},
                               {DType::f16, 0.01, DType::f32, {0, 1e-20F}}}) {
    MatrixData data = random_matrix_data({24, 1024, 32, ranges.scale_type}, 3);
    data.scales = gaussian(ranges.scale_type, 24, 32, 3, {0, static_cast<float>(ranges.scale)});
    const QuantizedMatrix matrix = data.matrix();
    const PackedMatrix packed = target().pack(matrix);
    for (const CallKind& kind : batches(ranges.x_type, DType::f32)) {
      EXPECT_TRUE(computes(matrix, packed, {.kind = kind, .x_values = ranges.x}))
          << name_of(ranges.scale_type) << " scales near " << ranges.scale;
    }
  }
}

// As in layers that were joined: no one factor brings all the rows into the range of f16.
TEST_P(HardCases, RowsOfEveryMagnitude) {
  for (const MatrixFormat& format : {MatrixFormat{61, 512, 64, DType::f32},
                                     {61, 512, 64, DType::f32, true},
                                     {.n = 61, .k = 512, .scale_type = DType::f32, .code_bits = 8},
                                     fp8.of_shape(61, 512)}) {
    MatrixData data = random_matrix_data(format, 3);
    for (int row = 0; row < data.scales.rows(); ++row) {
      for (int64_t group = 0; group < data.scales.columns(); ++group) {
        data.scales.set(row, group, row == 30 ? 0 : std::ldexp(data.scales.get(row, group), 3 * row - 90));
      }
    }
    const QuantizedMatrix matrix = data.matrix();
    const PackedMatrix packed = target().pack(matrix);
    for (const DType type : kernel_types) {
      for (const CallKind& kind : batches(type, DType::f32)) EXPECT_TRUE(computes(matrix, packed, {.kind = kind}));
    }
  }
}

// As with a scale for the whole tensor. This one lies halfway between two of bf16's numbers.
TEST_P(HardCases, OneScaleForAllTheWeights) {
  MatrixData data = random_matrix_data({64, 256}, 3);
  data.scales.fill(0x1.27p-7);
  const QuantizedMatrix matrix = data.matrix();
  EXPECT_TRUE(passes(check_accuracy(matrix, target().pack(matrix), {64, DType::bf16, DType::bf16, true})));
}

TEST_P(HardCases, ActivationOutliersAndALargeMean) {
  const QuantizedMatrix matrix = random_matrix({.n = 256, .k = 1024, .zero_points = true}, 4);
  const PackedMatrix packed = target().pack(matrix);
  for (const DType type : kernel_types) {
    for (const int64_t m : {8, 72}) {
      HostArray outliers = gaussian(type, m, matrix.k(), 4);
      for (int64_t row = 0; row < m; ++row) {
        for (const int64_t input : {0, 77, 78, 300, 511, 640, 901, 1023}) {
          outliers.set(row, input, 100 * outliers.get(row, input));
        }
      }
      for (const HostArray& x : {outliers, gaussian(type, m, matrix.k(), 4, {.mean = 50})}) {
        const Accuracy accuracy = sample_accuracy(x, matrix, multiply(x, packed, type));
        EXPECT_LE(accuracy.error, accuracy.bound)
            << (x == outliers ? "outliers; " : "large mean; ") << describe(CallKind{m, type, type});
      }
    }
  }
}

TEST_P(HardCases, ZeroPointsOf0And15) {
  MatrixData data = constant_matrix({8, 128, 128}, 5, 8, 0.25);
  data.zeros = {0, 8, 8, 8, 8, 8, 8, 15};
  const PackedMatrix packed = target().pack(data.matrix());
  for (const DType type : kernel_types) {
    EXPECT_EQ(multiply(constant(type, 1, 128, 1), packed, type).values(),
              (std::vector<double>{160, -96, -96, -96, -96, -96, -96, -320}));
  }
}

TEST_P(HardCases, SignedCodesAtTheirEnds) {
  const MatrixFormat format{.n = 3, .k = 64, .group_size = 32, .signed_codes = true};
  expect_constant(target(), constant_matrix(format, 0x8, 0x7, 0.5), DType::f16, 1, (-8 - 7) * 32);
  expect_constant(target(), constant_matrix(format, 0x7, 0x8, 0.5), DType::bf16, 1, (7 + 8) * 32);
  MatrixData without_zeros = constant_matrix(format, 0xf, 0, 0.5);
  without_zeros.zeros.clear();
  expect_constant(target(), without_zeros, DType::f32, 1, -32);
}

TEST_P(HardCases, EmptyBatchWithNullPointers) {
  const PackedMatrix packed = target().pack(random_matrix({8, 64}, 5));
  const View y{nullptr, DType::f16, 0, 8};
  EXPECT_NO_THROW(matmul({nullptr, DType::f16, 0, 64}, packed, y, {.beta = 1, .c = y}));
}

TEST_P(HardCases, AwkwardViewsAmidPoison) {
  // An aligned x whose last 16 bytes are partly poison is a case of its own.
  for (const int64_t k : {256, 251}) {
    for (const Placement& place :
         {Placement{.row_stride = 257}, {.row_stride = 256, .offset = 1}, {.row_stride = 264}, {.row_stride = -256}}) {
      for (const DType type : kernel_types) {
        for (const bool invariant : {false, true}) {
          EXPECT_TRUE(computes(target(), {.n = k, .k = k, .zero_points = true},
                               {.kind = {invariant ? 37 : 5, type, type, invariant},
                                .x_place = place,
                                .y_place = place,
                                .c = Addend::y_itself,
                                .scratch = k % 2 == 0}));
        }
      }
    }
  }
}

// Views may interleave without overlapping, as the columns of a fused buffer do.
TEST_P(HardCases, XAndYShareRowsOfOneBuffer) {
  const QuantizedMatrix matrix = random_matrix({24, 136, 32}, 6);
  const HostArray before = gaussian(DType::f16, 5, 136 + 24, 6);
  const DeviceArray both(device(), before);
  const auto inputs = [](const View& all) { return View{all.data, all.dtype, 5, 136, 160, all.offset}; };
  const auto outputs = [](const View& all) { return View{all.data, all.dtype, 5, 24, 160, all.offset + 272}; };
  const PackedMatrix packed = target().pack(matrix);
  matmul(inputs(both.view()), packed, outputs(both.view()));

  const HostArray after = both.read();
  const HostArray x(DType::f16, inputs(before.view()));
  EXPECT_TRUE(same_bits(HostArray(DType::f16, inputs(after.view())), x));
  EXPECT_TRUE(Expected(x, matrix, {5}).matches(HostArray(DType::f16, outputs(after.view()))));
}

// The copy is no better aligned than it must be, and outlives the original.
TEST_P(HardCases, MovedWeights) {
  for (const bool act_order : {false, true}) {
    const QuantizedMatrix matrix = random_matrix({.n = 45, .k = 700, .zero_points = true, .act_order = act_order}, 7);
    const HostArray x = gaussian(DType::bf16, 3, 700, 7);
    std::vector<std::byte> blob(packed_bytes(matrix, device()));
    Buffer first_home = poisoned_buffer(device(), blob.size());
    std::optional original = target().pack(matrix, {.blob = {first_home.data(), blob.size()}});
    const HostArray y = multiply(x, *original, DType::f32);
    const std::vector descriptor(original->descriptor().begin(), original->descriptor().end());
    EXPECT_TRUE(std::ranges::equal(descriptor, pack(matrix, device()).descriptor()));
    first_home.read(blob.data(), blob.size());
    original.reset();
    first_home.write(std::vector(blob.size(), poison).data(), blob.size());

    Buffer second_home(device(), NYBBLE_BLOB_ALIGNMENT + blob.size());
    second_home.write(blob.data(), blob.size(), NYBBLE_BLOB_ALIGNMENT);
    const Memory copy{second_home.data(), blob.size(), NYBBLE_BLOB_ALIGNMENT};
    const PackedMatrix moved = target().adopt(attach(device(), descriptor, copy));
    EXPECT_TRUE(same_bits(multiply(x, moved, DType::f32), y));
    EXPECT_TRUE(passes(check_lossless(matrix, moved)));
  }
}

}  // namespace
}  // namespace nybble::conformance
