#include <nybble/nybble.hpp>

#include <cmath>

#include "conformance/cuda_streams.hpp"
#include "conformance/late_writer.hpp"
#include "conformance/target.hpp"
#include "harness/accuracy.hpp"
#include "harness/device_array.hpp"
#include "harness/random.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::conformance {
namespace {

using namespace harness;

CONFORMANCE_SUITE(CudaNorm, every_device(Backend::cuda));
CONFORMANCE_SUITE(CudaNormChain, tensor_core_kernels());

HostArray exact_norm(const HostArray& x, const HostArray& weight, const NormOptions& options) {
  HostArray y(DType::f64, x.rows(), x.columns());
  for (int64_t row = 0; row < x.rows(); ++row) {
    double squares = 0;
    for (int64_t i = 0; i < x.columns(); ++i) squares += x.get(row, i) * x.get(row, i);
    const double root = std::sqrt(squares / static_cast<double>(x.columns()) + options.epsilon);
    for (int64_t i = 0; i < x.columns(); ++i)
      y.set(row, i, x.get(row, i) / root * (options.weight_offset + weight.get(0, i)));
  }
  return y;
}

void expect_rounded_once(const HostArray& y, const HostArray& exact) {
  const double rounding = relative_error(HostArray(y.dtype(), exact.view()), exact);
  EXPECT_LE(relative_error(y, exact), 1.01 * rounding + 1e-6);
}

TEST_P(CudaNorm, MatchesFloat64ForAnyTypesWidthAndPlacement) {
  constexpr std::array types{DType::f16, DType::bf16, DType::f32};
  for (const int64_t k : {1, 7, 128, 1000, 4096, 8200, 20003}) {
    for (int form = 0; form < 18; ++form) {
      SCOPED_TRACE(testing::Message() << "k " << k << ", form " << form);
      const HostArray x = gaussian(types.at(form % 3), 3, k, form);
      const HostArray weight = gaussian(types.at(form / 3 % 3), 1, k, 50);
      const DeviceArray x_there(device(), x, {.row_stride = k + 8, .offset = form / 9});
      const DeviceArray weight_there(device(), weight);
      const DeviceArray y(device(), x.dtype(), 3, k);
      const NormOptions options{.epsilon = 0.25, .weight_offset = static_cast<float>(form % 2)};
      rms_norm(device(), x_there.view(), weight_there.view(), y.view(), options);
      expect_rounded_once(y.read(), exact_norm(x, weight, options));
      EXPECT_EQ(y.damaged_bytes_around(), 0);

      rms_norm(device(), x_there.view(), weight_there.view(), x_there.view(), options);
      EXPECT_EQ(x_there.read(), y.read());
    }
  }
}

TEST_P(CudaNorm, AddsToTheResidualAndNormalizesWhatItStored) {
  for (const int64_t k : {5, 4096, 16392}) {
    const HostArray x = gaussian(DType::bf16, 4, k, 1);
    const HostArray weight = gaussian(DType::bf16, 1, k, 2);
    HostArray sum = gaussian(DType::bf16, 4, k, 3);
    const DeviceArray residual(device(), sum);
    for (int64_t i = 0; i < 4 * k; ++i) sum.set(i / k, i % k, sum.get(i / k, i % k) + x.get(i / k, i % k));
    const DeviceArray y(device(), x);
    const DeviceArray weight_there(device(), weight);
    const DeviceArray y_apart(device(), DType::bf16, 4, k);
    const DeviceArray sum_apart(device(), DType::bf16, 4, k);
    rms_norm(device(), y.view(), weight_there.view(), y_apart.view(),
             {.residual = residual.view(), .sum = sum_apart.view()});
    rms_norm(device(), y.view(), weight_there.view(), y.view(), {.residual = residual.view()});
    EXPECT_EQ(y_apart.read(), y.read());
    EXPECT_EQ(sum_apart.read(), sum);
    EXPECT_EQ(residual.read(), sum);
    EXPECT_EQ(residual.damaged_bytes_around(), 0);
    expect_rounded_once(y.read(), exact_norm(sum, weight, {}));
  }
}

TEST_P(CudaNorm, RefusesViewsThatDoNotFit) {
  const DeviceArray x(device(), DType::f16, 2, 8);
  const DeviceArray y(device(), DType::f16, 2, 8);
  const DeviceArray weight(device(), DType::f16, 1, 8);
  const HostArray on_host(DType::f16, 2, 8);
  EXPECT_THROW(rms_norm(device(), x.view(), x.view(), y.view()), Error);
  EXPECT_THROW(rms_norm(device(), x.view(), weight.view(), weight.view()), Error);
  EXPECT_THROW(rms_norm(device(), on_host.view(), weight.view(), y.view()), Error);
  EXPECT_THROW(rms_norm(device(), x.view(), weight.view(), y.view(), {.epsilon = -1}), Error);
  EXPECT_THROW(rms_norm(device(), x.view(), weight.view(), y.view(), {.residual = x.view()}), Error);
  EXPECT_THROW(rms_norm(device(), x.view(), weight.view(), y.view(), {.residual = x.view(), .sum = y.view()}), Error);
  EXPECT_THROW(rms_norm(Device("cpu"), on_host.view(), on_host.view(), on_host.view()), Error);
}

// Norms and products all start before the first kernel has written x, and each overwrites what the one before it reads.
TEST_P(CudaNormChain, TouchesMemoryInStreamOrder) {
  constexpr int64_t k = 1024;
  const PackedMatrix w = target().pack(random_matrix({k, k}, 1));
  const Stream stream = side_stream(device());
  for (const int64_t m : {1, 16, 40, 300}) {
    const DeviceArray first(device(), gaussian(DType::bf16, m, k, 2));
    const DeviceArray weight(device(), gaussian(DType::bf16, 1, k, 3));
    const auto chain = [&](bool overlaps) {
      const DeviceArray a(device(), DType::bf16, m, k);
      const DeviceArray b(device(), DType::bf16, m, k);
      const DeviceArray residual(device(), HostArray(DType::bf16, m, k));
      const auto address = [](const DeviceArray& array) {
        return static_cast<std::byte*>(const_cast<void*>(array.view().data)) + array.view().offset;
      };
      const Graph graph = capture(stream, [&] {
        check(copy_late(address(a), address(first), m * k * 2, stream.get()));
        for (int layer = 0; layer < 8; ++layer) {
          rms_norm(device(), a.view(), weight.view(), b.view(),
                   {.residual = residual.view(), .stream = stream.get(), .overlap_launches = overlaps});
          matmul(b.view(), w, a.view(), {.stream = stream.get(), .overlap_launches = overlaps});
        }
      });
      check(cudaGraphLaunch(graph.get(), stream.get()));
      return a.read(stream.get());
    };
    const HostArray in_order = chain(false);
    EXPECT_EQ(in_order.count_not_finite(), 0);
    EXPECT_EQ(chain(true), in_order) << m;
  }
}

}  // namespace
}  // namespace nybble::conformance
