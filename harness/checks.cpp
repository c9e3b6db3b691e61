#include "harness/checks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <tuple>

#include "harness/device_array.hpp"
#include "harness/matrix_bytes.hpp"
#include "harness/random.hpp"

namespace nybble::harness {
namespace {

HostArray activations(const PackedMatrix& packed, const CallKind& kind, uint64_t seed = 0) {
  return gaussian(kind.x_type, kind.m, packed.k(), seed);
}

HostArray multiply_as(const CallKind& kind, const HostArray& x, const PackedMatrix& packed) {
  return multiply(x, packed, kind.y_type, {.batch_invariant = kind.batch_invariant, .activations = kind.activations});
}

Verdict none_wrong(const char* name, int64_t wrong, std::string detail) {
  return {name, wrong == 0 ? Outcome::passed : Outcome::failed, static_cast<double>(wrong), std::move(detail)};
}

bool same_bytes(const void* a, const void* b, size_t bytes) {
  return a == nullptr || b == nullptr ? a == b : std::memcmp(a, b, bytes) == 0;
}

}  // namespace

HostArray multiply(const HostArray& x, const PackedMatrix& packed, DType y_type, MatmulOptions options) {
  const Device device = packed.device();
  const DeviceArray device_x(device, x);
  const DeviceArray device_y(device, y_type, x.rows(), packed.outputs());
  const Buffer scratch = poisoned_buffer(device, scratch_bytes(packed, x.rows(), options));
  options.scratch = {scratch.data(), scratch.bytes()};
  matmul(device_x.view(), packed, device_y.view(), options);
  return device_y.read(options.stream);
}

bool same_matrix(const QuantizedMatrix& a, const QuantizedMatrix& b) {
  const auto format = [](const Arrays& arrays) {
    return std::tuple(arrays.n, arrays.k, arrays.group_size, arrays.groups, arrays.scale_type, arrays.signed_codes,
                      arrays.subscale_type, arrays.scale_span, arrays.scales_divide, arrays.code_bits,
                      arrays.float_codes);
  };
  const Arrays left = a.wide_arrays();
  const Arrays right = b.wide_arrays();
  return format(left) == format(right) && std::ranges::equal(row_arrays(left), row_arrays(right), std::ranges::equal) &&
         same_bytes(left.table, right.table, 16 * sizeof(float)) &&
         same_bytes(left.group_index, right.group_index, left.k * sizeof(int32_t));
}

Verdict check_lossless(const QuantizedMatrix& matrix, const PackedMatrix& packed) {
  const bool unpacks = same_matrix(packed.unpack(), matrix);
  const HostArray on_host(DType::f32, matrix.n(), matrix.k());
  matrix.dequantize(on_host.view());
  const DeviceArray on_device(packed.device(), DType::f32, matrix.n(), matrix.k());
  packed.dequantize(on_device.view());
  const int64_t wrong = count_differences(on_device.read(), on_host);
  return {"lossless", unpacks && wrong == 0 ? Outcome::passed : Outcome::failed, static_cast<double>(wrong),
          fmt::format("unpacks to {} arrays; {} of {} weights differ", unpacks ? "the same" : "other", wrong,
                      matrix.n() * matrix.k())};
}

Verdict check_accuracy(const QuantizedMatrix& matrix, const PackedMatrix& packed, const CallKind& kind) {
  const char* name = "accurate";
  if (matrix.k() < min_accuracy_inputs) {
    return {name, Outcome::skipped, 0, fmt::format("promised from K = {}; K is {}", min_accuracy_inputs, matrix.k())};
  }
  // A small layer is called often enough to have outputs to average over.
  const int64_t calls = (min_accuracy_outputs - 1) / (kind.m * matrix.n()) + 1;
  HostArray all_x(kind.x_type, calls * kind.m, matrix.k());
  HostArray all_y(kind.y_type, calls * kind.m, matrix.n());
  for (int64_t call = 0; call < calls; ++call) {
    const HostArray x = activations(packed, kind, call);
    const HostArray y = multiply_as(kind, x, packed);
    std::ranges::copy(x.bytes(), all_x.row(call * kind.m).data());
    std::ranges::copy(y.bytes(), all_y.row(call * kind.m).data());
  }
  const Accuracy accuracy =
      measure_accuracy(all_y, exact_product(all_x, matrix), kind, may_round_table(matrix, kind.x_type));
  return {name, accuracy.kept() ? Outcome::passed : Outcome::failed, accuracy.error,
          fmt::format("error {:.2e}, promised {:.2e}; rounding alone gives {:.2e}", accuracy.error, accuracy.bound,
                      accuracy.rounding)};
}

Verdict check_repeatable(const PackedMatrix& packed, const CallKind& kind, int runs) {
  const HostArray x = activations(packed, kind);
  const HostArray first = multiply_as(kind, x, packed);
  int64_t wrong = 0;
  for (int run = 1; run < runs; ++run) wrong += count_differences(multiply_as(kind, x, packed), first);
  return none_wrong("repeatable", wrong, fmt::format("{} outputs changed in {} runs", wrong, runs));
}

Verdict check_rows_independent(const PackedMatrix& packed, const CallKind& kind) {
  const char* name = "rows independent";
  if (kind.m > 8 && !kind.batch_invariant) {
    return {name, Outcome::skipped, 0, "promised up to M = 8, and beyond that with batch_invariant"};
  }
  // A long batch repeats a few rows: a prime number of them, so that each falls on every position of a tile.
  const int64_t distinct = std::min<int64_t>(kind.m, 11);
  const HostArray rows = gaussian(kind.x_type, distinct, packed.k(), 0);
  std::vector<int64_t> order(kind.m);
  for (int64_t i = 0; i < kind.m; ++i) order[i] = i % distinct;

  HostArray alone(kind.y_type, distinct, packed.n());
  for (int64_t i = 0; i < distinct; ++i) {
    const HostArray y = multiply_as(kind, rows.select_rows(std::array{i}), packed);
    std::ranges::copy(y.bytes(), alone.row(i).data());
  }
  const int64_t wrong = count_differences(multiply_as(kind, rows.select_rows(order), packed), alone.select_rows(order));
  return none_wrong(name, wrong, fmt::format("{} outputs of {} rows differ from each row's alone", wrong, kind.m));
}

Verdict check_stays_in_views(const PackedMatrix& packed, const CallKind& kind) {
  const Device device = packed.device();
  const DeviceArray x(device, activations(packed, kind), {.row_stride = packed.k() + 1, .offset = 1});
  const DeviceArray y(device, kind.y_type, kind.m, packed.n(), {.row_stride = packed.n() + 3, .offset = 1});
  const DeviceArray c(device, kind.y_type, kind.m, packed.n());
  MatmulOptions options{
      .beta = 0, .c = c.view(), .batch_invariant = kind.batch_invariant, .activations = kind.activations};
  const Buffer scratch = poisoned_buffer(device, scratch_bytes(packed, kind.m, options));
  options.scratch = {scratch.data(), scratch.bytes()};
  matmul(x.view(), packed, y.view(), options);

  const int64_t poisoned = y.read().count_not_finite();
  const int64_t damaged = x.damaged_bytes_around() + y.damaged_bytes_around() + c.damaged_bytes_around();
  return none_wrong("stays in its views", poisoned + damaged,
                    fmt::format("{} outputs are NaN; {} bytes outside were written", poisoned, damaged));
}

Verdict check_nan_confined(const PackedMatrix& packed, const CallKind& kind) {
  using Limits = std::numeric_limits<double>;
  const HostArray clean_x = activations(packed, kind);
  const HostArray clean_y = multiply_as(kind, clean_x, packed);
  int64_t hidden = 0;
  int64_t spread = 0;
  for (const auto& [row, input, value] : {std::tuple(int64_t{0}, packed.k() - 1, Limits::quiet_NaN()),
                                          std::tuple(kind.m / 2, packed.k() / 2, -Limits::infinity()),
                                          std::tuple(kind.m - 1, int64_t{0}, Limits::infinity())}) {
    HostArray x = clean_x;
    x.set(row, input, value);
    HostArray y = multiply_as(kind, x, packed);
    hidden += y.columns() - y.count_not_finite(row);
    std::ranges::copy(clean_y.row(row), y.row(row).data());
    spread += count_differences(y, clean_y);
  }
  return none_wrong("NaN stays in its row", hidden + spread,
                    fmt::format("{} outputs of its row stayed finite; {} of other rows changed", hidden, spread));
}

}  // namespace nybble::harness
