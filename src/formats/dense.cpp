#include "formats/dense.hpp"

#include <algorithm>

#include "formats/gguf_layers.hpp"

namespace nybble::impl::formats {
namespace {

template <DType dtype>
void read_floats(const uint8_t* from, const View& row) {
  using Real = std::conditional_t<dtype == DType::f64, double, float>;
  for (int64_t i = 0; i < row.columns; ++i) store(row.dtype, row.data, i, load<Real>(dtype, from, i));
}

struct FloatType {
  std::string_view name;
  void (*read_row)(const uint8_t* from, const View& row);
};

constexpr auto float_types = std::to_array<FloatType>({{"F16", read_floats<DType::f16>},
                                                       {"BF16", read_floats<DType::bf16>},
                                                       {"F32", read_floats<DType::f32>},
                                                       {"F64", read_floats<DType::f64>}});

const FloatType* float_type_of(const Tensor& tensor) {
  return std::ranges::find(float_types, tensor.type, &FloatType::name);
}

void read_blocks(const Tensor& tensor, int64_t rows, int64_t row, const View& values) {
  const Threads alone{.count = 1};
  const std::span blocks(tensor.slab(row, rows), tensor.bytes / rows);
  dequantize(read_gguf_blocks(tensor.type, blocks, 1, values.columns, alone), values, alone);
}

}  // namespace

bool reads_as_numbers(const Tensor& tensor) {
  return float_type_of(tensor) != float_types.end() || is_wide_gguf_type(tensor.type);
}

void read_dense(const Tensor& tensor, const View& values, const Threads& threads) {
  if (!reads_as_numbers(tensor)) {
    fail(NYBBLE_UNSUPPORTED, "tensor '{}' is {}; only floats, Q5_0, Q5_1, Q5_K, Q6_K and Q8_0 are converted",
         tensor.name, tensor.type);
  }
  const int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < tensor.shape.size(); ++i) rows *= tensor.shape[i];
  require_shape("the values' view", values, rows, columns);
  require_writable("the values' view", values);
  if (values.empty()) return;
  const FloatType* floats = float_type_of(tensor);
  threads.for_each(rows, columns, [&](int64_t row) {
    if (tensor.in_blocks) return read_blocks(tensor, rows, row, values.slice_rows(row, 1));
    floats->read_row(tensor.slab(row, rows), values.slice_rows(row, 1));
  });
}

}  // namespace nybble::impl::formats
