#pragma once

#include <nybble/matrix.hpp>

#include <string>
#include <vector>

#include "harness/host_array.hpp"

namespace nybble::harness {

enum class Levels { integers, float_zeros, offsets, table, f32_table, float4, float8 };

struct MatrixFormat {
  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = 128;
  DType scale_type = DType::f16;
  bool zero_points = false;
  bool signed_codes = false;
  bool act_order = false;
  Levels levels = Levels::integers;
  SubscaleType subscale_type = SubscaleType::none;
  int64_t scale_span = 1;
  bool scales_divide = false;
  int code_bits = 4;
};

std::string describe(const MatrixFormat& format);

// The arrays of a matrix, to be changed at will before it is made.
struct MatrixData {
  Arrays arrays() const;
  QuantizedMatrix matrix() const { return QuantizedMatrix(arrays()); }

  MatrixFormat format;
  std::vector<uint8_t> codes;
  HostArray scales;
  std::vector<uint8_t> zeros;
  std::vector<int32_t> group_index;
  HostArray offsets;  // or float zeros
  std::vector<float> table;
  std::vector<uint8_t> subscales;
  std::vector<uint8_t> suboffsets;
};

// Codes and zeros are uniform. Scales have either sign, and such a size that y is about as large as a Gaussian x.
MatrixData random_matrix_data(const MatrixFormat& format, uint64_t seed);

inline QuantizedMatrix random_matrix(const MatrixFormat& format, uint64_t seed) {
  return random_matrix_data(format, seed).matrix();
}

}  // namespace nybble::harness
