#pragma once

#include <tuple>
#include <vector>

#include "conformance/product.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {

// The formats that files have, and some that only arrays can make.
inline std::vector<MatrixFormat> each_family(int64_t n, int64_t k) {
  std::vector<MatrixFormat> all{
      {.group_size = 48,
       .zero_points = true,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = 3,
       .scales_divide = true},
      {.group_size = 16,
       .scale_type = DType::f32,
       .levels = Levels::offsets,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = 4,
       .scales_divide = true},
      {.group_size = 16,
       .scale_type = DType::bf16,
       .levels = Levels::table,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = whole_row,
       .scales_divide = true},
      {.group_size = 48,
       .scale_type = DType::bf16,
       .levels = Levels::float4,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = whole_row,
       .scales_divide = true},
      {.group_size = 96, .levels = Levels::float4, .subscale_type = SubscaleType::int8, .scale_span = whole_row},
      {.group_size = 16, .levels = Levels::float4, .subscale_type = SubscaleType::e8m0, .scale_span = whole_row},
      {.group_size = 48, .levels = Levels::table, .subscale_type = SubscaleType::e8m0, .scale_span = 3},
      {.group_size = whole_row, .levels = Levels::offsets},
      {.group_size = 96, .zero_points = true, .signed_codes = true, .code_bits = 5},
      {.group_size = 48,
       .zero_points = true,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = 3,
       .scales_divide = true,
       .code_bits = 6},
      {.group_size = 16, .scale_type = DType::f32, .levels = Levels::float_zeros, .code_bits = 8},
      {.group_size = 48, .scale_type = DType::bf16, .levels = Levels::float8, .code_bits = 8}};
  for (const NamedFormat& named : named_formats) all.push_back(named.format);
  for (MatrixFormat& format : all) std::tie(format.n, format.k) = std::pair(n, k);
  return all;
}

}  // namespace nybble::conformance
