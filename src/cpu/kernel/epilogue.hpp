// `finish`, for a tile's outputs of one token.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa>
void add_outputs(const View& view, int64_t token, int64_t output, float factor, float (&values)[tile_rows]) {
  alignas(64) float terms[tile_rows];
  to_floats<Isa, tile_rows>(view.dtype, view.row(token) + output * size_of(view.dtype), terms);
  for (int i = 0; i < tile_rows; ++i) values[i] += factor * terms[i];
}

template <class Isa>
void write_outputs(const Epilogue& epilogue, int64_t token, int64_t output, const float (&sums)[tile_rows]) {
  const View& y = epilogue.y;
  if (y.columns - output < tile_rows) {
    for (int64_t i = 0; i < y.columns - output; ++i) finish(epilogue, token, output + i, sums[i]);
    return;
  }
  alignas(64) float values[tile_rows];
  for (int i = 0; i < tile_rows; ++i) values[i] = epilogue.alpha * sums[i] * sum_unit;
  if (!epilogue.c.empty()) add_outputs<Isa>(epilogue.c, token, output, epilogue.beta, values);
  if (!epilogue.bias.empty()) add_outputs<Isa>(epilogue.bias, 0, output, 1, values);
  from_floats<Isa, tile_rows>(y.dtype, values, y.row(token) + output * size_of(y.dtype));
}

}  // namespace nybble::impl::cpu
