// The forms that the weights of well-known files take.
#pragma once

#include <array>
#include <string_view>

#include "harness/random_matrix.hpp"

namespace nybble::harness {

struct NamedFormat {
  constexpr MatrixFormat of_shape(int64_t n, int64_t k) const {
    MatrixFormat shaped = format;
    shaped.n = n;
    shaped.k = k;
    return shaped;
  }

  std::string_view name;
  MatrixFormat format;
};

inline constexpr NamedFormat q4_k{
    "q4_k", {.group_size = 32, .levels = Levels::offsets, .subscale_type = SubscaleType::int8, .scale_span = 8}};
inline constexpr NamedFormat mxfp4{"mxfp4",
                                   {.group_size = 32,
                                    .scale_type = DType::f32,
                                    .levels = Levels::float4,
                                    .subscale_type = SubscaleType::e8m0,
                                    .scale_span = whole_row}};
inline constexpr NamedFormat nvfp4{"nvfp4",
                                   {.group_size = 16,
                                    .scale_type = DType::f32,
                                    .levels = Levels::float4,
                                    .subscale_type = SubscaleType::e4m3,
                                    .scale_span = whole_row}};

inline constexpr NamedFormat q6_k{
    "q6_k", {.group_size = 16, .subscale_type = SubscaleType::int8, .scale_span = 16, .code_bits = 6}};
inline constexpr NamedFormat q5_k{"q5_k",
                                  {.group_size = 32,
                                   .levels = Levels::offsets,
                                   .subscale_type = SubscaleType::int8,
                                   .scale_span = 8,
                                   .code_bits = 5}};
inline constexpr NamedFormat int8{"int8", {.group_size = 128, .code_bits = 8}};
inline constexpr NamedFormat fp8{
    "fp8", {.group_size = whole_row, .scale_type = DType::f32, .levels = Levels::float8, .code_bits = 8}};

inline constexpr std::array named_formats{
    NamedFormat{"q4_0", {.group_size = 32}},
    NamedFormat{"q4_1", {.group_size = 32, .levels = Levels::offsets}},
    q4_k,
    NamedFormat{"mlx", {.group_size = 64, .scale_type = DType::bf16, .levels = Levels::offsets}},
    NamedFormat{"onnx", {.group_size = 128, .levels = Levels::float_zeros}},
    NamedFormat{"iq4_nl", {.group_size = 32, .levels = Levels::table}},
    NamedFormat{"iq4_xs",
                {.group_size = 32, .levels = Levels::table, .subscale_type = SubscaleType::int8, .scale_span = 8}},
    NamedFormat{"nf4", {.group_size = 64, .scale_type = DType::f32, .levels = Levels::f32_table}},
    mxfp4,
    nvfp4,
    NamedFormat{"q5_0", {.group_size = 32, .code_bits = 5}},
    NamedFormat{"q5_1", {.group_size = 32, .levels = Levels::offsets, .code_bits = 5}},
    q5_k,
    q6_k,
    NamedFormat{"mlx6", {.group_size = 64, .scale_type = DType::bf16, .levels = Levels::offsets, .code_bits = 6}},
    NamedFormat{"q8_0", {.group_size = 32, .signed_codes = true, .code_bits = 8}},
    int8,
    NamedFormat{"int8_zeros", {.group_size = 128, .zero_points = true, .code_bits = 8}},
    NamedFormat{"mlx8", {.group_size = 64, .scale_type = DType::bf16, .levels = Levels::offsets, .code_bits = 8}},
    fp8,
    NamedFormat{"fp8_blocks", {.group_size = 128, .scale_type = DType::f32, .levels = Levels::float8, .code_bits = 8}},
    NamedFormat{"mxfp8",
                {.group_size = 32,
                 .scale_type = DType::f32,
                 .levels = Levels::float8,
                 .subscale_type = SubscaleType::e8m0,
                 .scale_span = whole_row,
                 .code_bits = 8}}};

}  // namespace nybble::harness
