// A bad argument is named, and nothing is written.
#include <nybble/unstable.hpp>

#include "conformance/product.hpp"
#include "core/refusal.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

template <class Field, class Value>
View with(View view, Field View::*field, Value value) {
  view.*field = static_cast<Field>(value);
  return view;
}

Memory start_of(const View& view) { return {const_cast<void*>(view.data), 64, view.offset}; }

CONFORMANCE_SUITE(Refusals, every_device());

TEST_P(Refusals, OfMatmul) {
  const QuantizedMatrix matrix = random_matrix({24, 64, 32}, 1);
  const PackedMatrix w = target().pack(matrix);
  const DeviceArray x_array(device(), gaussian(DType::f16, 3, 64, 1));
  const HostArray y_before = gaussian(DType::f16, 3, 24, 2);
  const DeviceArray y_array(device(), y_before);
  const View x = x_array.view();
  const View y = y_array.view();

  struct BadCall {
    const char* message;
    View x;
    View y;
    MatmulOptions options = {};
  };
  for (const BadCall& bad : std::initializer_list<BadCall>{
           {"x is 3 x 63, but the matrix has 64 inputs", with(x, &View::columns, 63), y},
           {"x is -1 x 64", with(x, &View::rows, -1), y},
           {"x is f64", with(x, &View::dtype, DType::f64), y},
           {"x has the unknown dtype 9", with(x, &View::dtype, 9), y},
           {"x is 3 x 64 but its data is null", with(x, &View::data, nullptr), y},
           {"f16 elements must be aligned to 2 bytes", with(x, &View::offset, x.offset + 1), y},
           {"at most 2^56 elements", with(x, &View::row_stride, INT64_MAX), y},
           {"y is 2 x 24; it must be 3 x 24", x, with(y, &View::rows, 2)},
           {"y is 3 x 23; it must be 3 x 24", x, with(y, &View::columns, 23)},
           {"y has a row stride of 23", x, with(y, &View::row_stride, 23)},
           {"y has a row stride of 0", x, with(y, &View::row_stride, 0)},
           {"x overlaps y", with(with(y, &View::columns, 64), &View::row_stride, 0), y},
           {"y overlaps the packed matrix", x, {w.blob().data, DType::f16, 3, 24}},
           {"beta is 1 but there is no c", x, y, {.beta = 1}},
           {"c is 3 x 64; it must be 3 x 24", x, y, {.beta = 1, .c = x}},
           {"c overlaps y", x, y, {.beta = 1, .c = with(y, &View::offset, y.offset + 2)}},
           {"c overlaps y", x, y, {.beta = 1, .c = with(y, &View::dtype, DType::bf16)}},
           {"c overlaps y", x, y, {.beta = 1, .c = with(y, &View::row_stride, 0)}},
           {"the bias is 3 x 64; it must be 1 x 24", x, y, {.bias = x}},
           {"the bias overlaps y", x, y, {.bias = with(y, &View::rows, 1)}},
           {"the scratch is null", x, y, {.scratch = {nullptr, 64}}},
           {"the scratch overlaps", x, y, {.scratch = start_of(y)}},
           {"the scratch overlaps", x, y, {.scratch = start_of(x)}},
           {"the scratch overlaps", x, y, {.scratch = w.blob()}},
           {"the thread count is -1", x, y, {.threads = {-1}}}}) {
    EXPECT_TRUE(refuses([&] { matmul(bad.x, w, bad.y, bad.options); }, bad.message));
  }
  EXPECT_TRUE(same_bits(y_array.read(), y_before));
  EXPECT_EQ(y_array.damaged_bytes_around(), 0);
  EXPECT_TRUE(computes(matrix, w, {}));
}

// Each pair has blobs of one size. On CUDA a product traps instead, which cuda_blob_test.cpp tries.
TEST_P(Refusals, OfAStaleDescriptor) {
  const QuantizedMatrix matrix = random_matrix({128, 256, 32, DType::f16}, 2);
  const PackedMatrix stale = target().pack(matrix);
  const HostArray x = gaussian(DType::f32, 40, 256, 2);
  for (const PackedMatrix& present :
       {target().pack(random_matrix({128, 256, 32, DType::bf16}, 2)), target().pack(matrix, {.gate = Gate{}})}) {
    const PackedMatrix w = attach(device(), stale.descriptor(), present.blob());
    EXPECT_TRUE(refuses([&] { w.unpack(); }, "its own descriptor"));
    const DeviceArray weights(device(), HostArray(DType::f32, 128, 256));
    if (device().info().backend == Backend::cpu) {
      EXPECT_TRUE(refuses([&] { multiply(x, w, DType::f32); }, "its own descriptor"));
      EXPECT_TRUE(refuses([&] { w.dequantize(weights.view()); }, "its own descriptor"));
    } else if (device().info().backend == Backend::opencl) {
      w.dequantize(weights.view());
      EXPECT_EQ(weights.read().count_not_finite(127), 256);
      EXPECT_EQ(multiply(x, w, DType::f32).count_not_finite(39), 128);
      EXPECT_EQ(multiply(x.select_rows(std::vector<int64_t>{0}), w, DType::f32).count_not_finite(0), 128);
    }
  }
}

TEST_P(Refusals, OfABadBlobOrDescriptor) {
  const QuantizedMatrix matrix = random_matrix({24, 64, 32}, 2);
  const PackedMatrix packed = target().pack(matrix);
  const size_t bytes = packed.blob().bytes;
  const DeviceArray room(device(), DType::f32, 0, 0, {.guard_bytes = static_cast<int64_t>(bytes)});
  auto* start = static_cast<std::byte*>(const_cast<void*>(room.view().data));

  using BadBlob = std::pair<const char*, Memory>;
  for (const BadBlob& bad : {BadBlob{"this matrix needs", {start, bytes - 1}},
                             {"must be aligned to 16 bytes", {start, bytes, 8}},
                             {"the blob is null", {nullptr, bytes}}}) {
    EXPECT_TRUE(refuses([&] { pack(matrix, device(), {.blob = bad.second}); }, bad.first));
    EXPECT_TRUE(refuses([&] { attach(device(), packed.descriptor(), bad.second); }, bad.first));
  }
  EXPECT_EQ(room.damaged_bytes_around(), 0);
  EXPECT_TRUE(refuses([&] { attach(device(), packed.descriptor(), {start, bytes + 16}); }, "do not belong together"));

  std::vector descriptor(packed.descriptor().begin(), packed.descriptor().end());
  EXPECT_TRUE(refuses([&] { attach(device(), std::span(descriptor).first(8), packed.blob()); }, "has 8 bytes"));
  descriptor[0] ^= std::byte{1};
  EXPECT_TRUE(refuses([&] { attach(device(), descriptor, packed.blob()); }, "the descriptor is damaged"));
  for (const Target& other : every_device()) {
    if (other.device.info().backend == device().info().backend) continue;
    EXPECT_TRUE(refuses([&] { attach(other.device, packed.descriptor(), packed.blob()); }, "another backend"));
  }
}

TEST_P(Refusals, OfDequantize) {
  const PackedMatrix packed = target().pack(random_matrix({24, 64, 32}, 3));
  const DeviceArray weights(device(), DType::f16, 24, 64);
  const HostArray before = weights.read();
  const View view = weights.view();
  EXPECT_TRUE(refuses([&] { packed.dequantize(with(view, &View::rows, 23)); }, "it must be 24 x 64"));
  EXPECT_TRUE(refuses([&] { packed.dequantize(with(view, &View::row_stride, 63)); }, "its rows overlap"));
  EXPECT_TRUE(refuses([&] { packed.dequantize({packed.blob().data, DType::f16, 24, 64}); }, "overlaps the packed"));
  EXPECT_TRUE(same_bits(weights.read(), before));
}

TEST_P(Refusals, OfAnUnknownKernelOrSetting) {
  const PackedMatrix packed = target().pack(random_matrix({24, 64, 32}, 4));
  const std::string& kernel = target().kernel;
  EXPECT_TRUE(refuses([&] { unstable::force(packed, "imagined"); }, "no kernel called 'imagined'; it has " + kernel));
  EXPECT_TRUE(refuses([&] { unstable::force(packed, kernel + " warps"); }, "name=integer"));
  const HostArray x(DType::f16, 1, 64);
  EXPECT_THROW(multiply(x, unstable::force(packed, kernel + " imagined=1"), DType::f16), Error);
}

}  // namespace
}  // namespace nybble::conformance
