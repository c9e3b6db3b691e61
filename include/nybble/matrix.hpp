#pragma once

#include <nybble/matrix.h>
#include <nybble/types.hpp>

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

namespace nybble {

inline constexpr int64_t whole_row = NYBBLE_WHOLE_ROW;

enum class SubscaleType : nybble_subscale_type {
  none = NYBBLE_SUBSCALE_NONE,
  int8 = NYBBLE_SUBSCALE_INT8,
  e4m3 = NYBBLE_SUBSCALE_E4M3,
  e8m0 = NYBBLE_SUBSCALE_E8M0
};

// See nybble_arrays.
struct Arrays {
  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = whole_row;
  int64_t groups = 0;
  DType scale_type = DType::f16;
  bool signed_codes = false;
  const uint8_t* codes = nullptr;
  const void* scales = nullptr;
  const uint8_t* zeros = nullptr;
  const void* float_zeros = nullptr;
  const void* offsets = nullptr;
  const float* table = nullptr;
  const int32_t* group_index = nullptr;
  int64_t code_row_stride = contiguous;
  SubscaleType subscale_type = SubscaleType::none;
  const uint8_t* subscales = nullptr;
  const uint8_t* suboffsets = nullptr;
  int64_t scale_span = 1;
  bool scales_divide = false;
  int code_bits = 4;
  bool float_codes = false;
};

class QuantizedMatrix {
 public:
  explicit QuantizedMatrix(const Arrays& a) {
    const nybble_arrays arrays{sizeof(nybble_arrays),
                               a.n,
                               a.k,
                               a.group_size,
                               a.groups,
                               static_cast<nybble_dtype>(a.scale_type),
                               a.signed_codes,
                               a.codes,
                               a.scales,
                               a.zeros,
                               a.float_zeros,
                               a.offsets,
                               a.table,
                               a.group_index,
                               a.code_row_stride,
                               static_cast<nybble_subscale_type>(a.subscale_type),
                               a.subscales,
                               a.suboffsets,
                               a.scale_span,
                               a.scales_divide,
                               {},
                               a.code_bits,
                               a.float_codes};
    handle_ = detail::make(nybble_matrix_free, nybble_matrix_create, &arrays);
  }
  explicit QuantizedMatrix(std::shared_ptr<const nybble_matrix> handle) : handle_(std::move(handle)) {}

  // Valid while the matrix lives. The first refuses codes of more than 4 bits, and the second takes any.
  Arrays arrays() const { return arrays_from(nybble_matrix_arrays); }
  Arrays wide_arrays() const { return arrays_from(nybble_matrix_wide_arrays); }

  int64_t n() const { return wide_arrays().n; }
  int64_t k() const { return wide_arrays().k; }
  int code_bits() const { return wide_arrays().code_bits; }

  void dequantize(const View& weights, const Threads& threads = {}) const {
    using namespace detail;
    check(nybble_matrix_dequantize(handle(), address(to_c(weights)), address(to_c(threads))));
  }

  QuantizedMatrix slice_n(int64_t begin, int64_t end) const {
    return QuantizedMatrix(detail::make(nybble_matrix_free, nybble_matrix_slice_n, handle(), begin, end));
  }
  QuantizedMatrix slice_k(int64_t begin, int64_t end) const {
    return QuantizedMatrix(detail::make(nybble_matrix_free, nybble_matrix_slice_k, handle(), begin, end));
  }

  const nybble_matrix* handle() const { return handle_.get(); }

 private:
  Arrays arrays_from(decltype(&nybble_matrix_arrays) function) const {
    const auto a = detail::receive<nybble_arrays>(NYBBLE_ARRAYS_INIT, function, handle());
    return {a.n,
            a.k,
            a.group_size,
            a.groups,
            static_cast<DType>(a.scale_type),
            a.signed_codes,
            a.codes,
            a.scales,
            a.zeros,
            a.float_zeros,
            a.offsets,
            a.table,
            a.group_index,
            a.code_row_stride,
            static_cast<SubscaleType>(a.subscale_type),
            a.subscales,
            a.suboffsets,
            a.scale_span,
            a.scales_divide,
            a.code_bits,
            a.float_codes};
  }

  std::shared_ptr<const nybble_matrix> handle_;
};

namespace detail {

inline std::vector<const nybble_matrix*> handles_of(const std::vector<QuantizedMatrix>& matrices) {
  std::vector<const nybble_matrix*> handles;
  handles.reserve(matrices.size());
  for (const QuantizedMatrix& matrix : matrices) handles.push_back(matrix.handle());
  return handles;
}

}  // namespace detail

inline QuantizedMatrix from_gguf(const char* type, std::span<const std::byte> blocks, int64_t n, int64_t k,
                                 const Threads& threads = {}) {
  using namespace detail;
  return QuantizedMatrix(make(nybble_matrix_free, nybble_matrix_from_gguf, type, blocks.data(), blocks.size(), n, k,
                              address(to_c(threads))));
}

inline QuantizedMatrix join(const std::vector<QuantizedMatrix>& parts) {
  using namespace detail;
  return QuantizedMatrix(make(nybble_matrix_free, nybble_matrix_join, handles_of(parts).data(), parts.size()));
}

struct QuantizeOptions {
  int64_t group_size = 128;
  DType scale_type = DType::f16;
  bool zero_points = false;
  bool search_scales = true;
  Threads threads = {};
  View importance = {};  // left as 0 x 0 if there is none
  int code_bits = 4;
};

inline QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options = {}) {
  const nybble_view view = detail::to_c(weights);
  const nybble_threads threads = detail::to_c(options.threads);
  const nybble_view importance = detail::to_c(options.importance);
  const nybble_quantize_options c_options{sizeof(nybble_quantize_options),
                                          options.group_size,
                                          static_cast<nybble_dtype>(options.scale_type),
                                          options.zero_points,
                                          options.search_scales,
                                          &threads,
                                          detail::if_given(importance),
                                          options.code_bits};
  return QuantizedMatrix(detail::make(nybble_matrix_free, nybble_quantize, &view, &c_options));
}

}  // namespace nybble
