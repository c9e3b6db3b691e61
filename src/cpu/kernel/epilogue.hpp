// From sums to y, a tile's outputs of one token at a time.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa>
void add_outputs(const View& view, int64_t token, int64_t output, float factor, float (&values)[tile_rows]) {
  alignas(64) float terms[tile_rows];
  to_floats<Isa, tile_rows>(view.dtype, view.row(token) + output * size_of(view.dtype), terms);
  for (int i = 0; i < tile_rows; ++i) values[i] += factor * terms[i];
}

// A tile's outputs lie a row apart, which is further than the processor looks ahead.
[[gnu::always_inline]] inline void prefetch_outputs(const Epilogue& epilogue, Range tokens, int64_t row) {
  const int64_t bytes_per_sum = size_of(epilogue.y.dtype) / (epilogue.gate.has_gate_rows() ? 2 : 1);
  for (int64_t token = tokens.first; token < tokens.end; ++token) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(epilogue.y.row(token)) + row * bytes_per_sum;
    for (int64_t at = 0; at <= tile_rows * bytes_per_sum; at += cache_line) prefetch<Cache::l2>(first + at);
  }
}

template <class Isa, int RowsPerOutput>
void write_activated(const Epilogue& epilogue, int64_t token, int64_t row, const float (&sums)[tile_rows]) {
  constexpr int outputs = tile_rows / RowsPerOutput;
  const View& y = epilogue.y;
  const Gate gate = epilogue.gate;
  const int64_t present = std::min<int64_t>(outputs, y.columns - row / RowsPerOutput);
  alignas(64) float values[tile_rows];
  for (int i = 0; i < tile_rows; ++i) values[i] = epilogue.alpha * sums[i] * sum_unit;
  for (int64_t i = 0; !epilogue.bias.empty() && i < RowsPerOutput * present; ++i) {
    values[i] += load(epilogue.bias.dtype, epilogue.bias.data, gate.source_row(row + i, RowsPerOutput * y.columns));
  }
  alignas(64) float activated[outputs];
  for (int i = 0; i < outputs; ++i) {
    activated[i] = RowsPerOutput == 2 ? gate.apply(values[2 * i], values[2 * i + 1]) : gate.activate(values[i]);
  }
  std::byte* to = y.row(token) + row / RowsPerOutput * size_of(y.dtype);
  if (present == outputs) return from_floats<Isa, outputs>(y.dtype, activated, to);
  for (int64_t i = 0; i < present; ++i) store(y.dtype, to, i, activated[i]);
}

template <class Isa>
void write_outputs(const Epilogue& epilogue, int64_t token, int64_t output, const float (&sums)[tile_rows]) {
  if (epilogue.gate.has_gate_rows()) return write_activated<Isa, 2>(epilogue, token, output, sums);
  if (epilogue.gate.exists()) return write_activated<Isa, 1>(epilogue, token, output, sums);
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

template <class Isa>
void combine(const View& results, std::span<const int32_t> places, const float* weights, const Epilogue& epilogue) {
  for (int64_t output = 0; output < results.columns; output += tile_rows) {
    const int64_t present = std::min<int64_t>(tile_rows, results.columns - output);
    alignas(64) float sums[tile_rows] = {};
    for (size_t pair = 0; pair < places.size(); ++pair) {
      if (places[pair] < 0) continue;
      const float weight = (weights != nullptr ? weights[pair] : 1) / sum_unit;
      if (present == tile_rows) {
        add_outputs<Isa>(results, places[pair], output, weight, sums);
      } else {
        for (int64_t i = 0; i < present; ++i)
          sums[i] += weight * load(results.dtype, results.row(places[pair]), output + i);
      }
    }
    write_outputs<Isa>(epilogue, 0, output, sums);
  }
}

}  // namespace nybble::impl::cpu
