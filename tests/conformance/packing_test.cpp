// What a device does with a matrix apart from multiplying it.
#include <algorithm>

#include "conformance/product.hpp"

namespace nybble::conformance {
namespace {

std::vector<MatrixFormat> every_format(int64_t n, int64_t k) {
  std::vector<MatrixFormat> formats;
  for (const int64_t group_size : group_sizes) {
    for (const DType scale_type : kernel_types) {
      for (const bool zero_points : {false, true}) {
        for (const bool act_order : {false, true}) {
          formats.push_back({n, k, group_size, scale_type, zero_points, false, act_order});
        }
      }
    }
  }
  return formats;
}

std::vector<std::byte> contents(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.bytes());
  buffer.read(bytes.data(), bytes.size());
  return bytes;
}

CONFORMANCE_SUITE(Packing, every_device());

TEST_P(Packing, IsLossless) {
  Random random(1);
  for (MatrixFormat format : every_format(0, 0)) {
    format.n = random.between(1, 70);
    format.k = random.between(1, random.pick({40, 1300, 1300}));
    format.signed_codes = random.one_in(2);
    const QuantizedMatrix matrix = random_matrix(format, random.bits());
    ASSERT_TRUE(passes(check_lossless(matrix, target().pack(matrix)))) << describe(format);
  }
}

TEST_P(Packing, KeepsScalesAtTheEndsOfTheirRange) {
  for (const DType scale_type : kernel_types) {
    MatrixData data = random_matrix_data({.n = 1, .k = 256, .group_size = 32, .scale_type = scale_type}, 2);
    const bool narrow = scale_type == DType::f16;
    const std::vector<double> scales{0.0, -0.0, 0x1p-24, 0x1p-133, 1.0 / 3, -65280, 0x1p-14, narrow ? 65504 : 0x1p127};
    data.scales = HostArray(scale_type, {scales.data(), DType::f64, 1, 8});
    const QuantizedMatrix matrix = data.matrix();
    EXPECT_TRUE(passes(check_lossless(matrix, target().pack(matrix)))) << name_of(scale_type);
  }
}

TEST_P(Packing, DequantizesIntoAnyView) {
  for (const bool act_order : {false, true}) {
    const QuantizedMatrix matrix = random_matrix({21, 333, 32, DType::f32, true, false, act_order}, 3);
    const PackedMatrix packed = target().pack(matrix);
    for (const DType type : kernel_types) {
      const HostArray on_host(type, 21, 333);
      matrix.dequantize(on_host.view());
      for (const Placement& place : {Placement{}, {.row_stride = 336}, {.row_stride = -335, .offset = 1}}) {
        const DeviceArray weights(device(), type, 21, 333, place);
        packed.dequantize(weights.view());
        EXPECT_TRUE(same_bits(weights.read(), on_host)) << name_of(type) << ", stride " << place.row_stride;
        EXPECT_EQ(weights.damaged_bytes_around(), 0) << name_of(type) << ", stride " << place.row_stride;
      }
    }
  }
}

// K is a multiple of every group size, so that nothing is padding.
TEST_P(Packing, AddsAtMostTwelvePercent) {
  for (const MatrixFormat& format : every_format(128, 4608)) {
    const MatrixData data = random_matrix_data(format, 4);
    const size_t source =
        data.codes.size() + data.scales.bytes().size() + data.zeros.size() + std::span(data.group_index).size_bytes();
    EXPECT_LE(100 * packed_bytes(data.matrix(), device()), 112 * source) << describe(format);
  }
}

TEST_P(Packing, FillsExactlyTheCallersBlob) {
  for (const bool act_order : {false, true}) {
    const QuantizedMatrix matrix = random_matrix({.n = 37, .k = 301, .group_size = 32, .act_order = act_order}, 5);
    const size_t bytes = packed_bytes(matrix, device());
    EXPECT_EQ(target().pack(matrix).blob().bytes, bytes);

    constexpr size_t margin = NYBBLE_BLOB_ALIGNMENT;
    const Buffer dirty = poisoned_buffer(device(), margin + bytes + margin);
    const PackedMatrix packed = target().pack(matrix, {.blob = {dirty.data(), bytes + margin, margin}});
    EXPECT_EQ(packed.blob().data, dirty.data());
    EXPECT_EQ(packed.blob().offset, margin);
    EXPECT_TRUE(computes(matrix, packed, {.kind = {2}}));

    // The blob does not depend on what its memory held, and the margins are untouched.
    Buffer clean(device(), bytes);
    clean.write(std::vector<std::byte>(bytes).data(), bytes);
    target().pack(matrix, {.blob = {clean.data(), bytes}});
    std::vector expected(dirty.bytes(), poison);
    std::ranges::copy(contents(clean), expected.begin() + margin);
    EXPECT_TRUE(contents(dirty) == expected);
  }
}

TEST_P(Packing, OutlivesItsMatrixAndDeviceHandle) {
  const MatrixFormat format{.n = 20, .k = 200, .act_order = true};
  const PackedMatrix packed = pack(random_matrix(format, 6), Device(device().info().name));
  EXPECT_EQ(packed.device().info().name, device().info().name);
  EXPECT_TRUE(computes(random_matrix(format, 6), packed, {}));
}

}  // namespace
}  // namespace nybble::conformance
