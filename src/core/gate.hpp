// The gated epilogue. Packing puts each gate row just before its up row, so one lane of any kernel has both sums.
//
// Every activation is one formula, so no kernel branches on it:
//
//   (g or g^2) * sigmoid(g * slope(g^2)) * (u + up_offset)      with g from `floor` to `limit`, and u within +-limit
//
// In an ungated matrix every sum is a g, and the last factor is left out.
#pragma once

#include <nybble/packed.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

namespace nybble::impl {

enum class GateRows : nybble_gate_rows {
  none = 0,
  halves = NYBBLE_GATE_HALVES,
  interleaved = NYBBLE_GATE_INTERLEAVED,
  ungated = NYBBLE_GATE_UNGATED
};

struct Gate {
  // Beyond this g^2 the slope stays as it is. GELU's sigmoid is 0 or 1 by then.
  static constexpr float max_square = 30;

  // Whether there is an activation, and whether two sums then make one output.
  constexpr bool exists() const { return rows != GateRows::none; }
  constexpr bool has_gate_rows() const { return rows == GateRows::halves || rows == GateRows::interleaved; }
  constexpr int64_t outputs(int64_t n) const { return has_gate_rows() ? n / 2 : n; }

  // Which of the caller's n rows a stored one is.
  template <class Index>
  constexpr Index source_row(Index stored, Index n) const {
    return rows == GateRows::halves ? stored / 2 + stored % 2 * (n / 2) : stored;
  }

  // These two keep a NaN.
  constexpr float clamp_gate(float g) const { return at_most_limit(g < floor ? floor : g); }
  constexpr float clamp_up(float u) const { return at_most_limit(u < -limit ? -limit : u); }

  float activate(float g) const {
    g = clamp_gate(g);
    const float square = std::min(g * g, max_square);
    float sum = slope[5];
    for (int i = 4; i >= 0; --i) sum = sum * square + slope[i];
    return g * (squares ? g : 1) / (1 + power_of_two(g * sum));
  }
  float apply(float g, float u) const { return activate(g) * (clamp_up(u) + up_offset); }

  GateRows rows = GateRows::none;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  std::array<float, 6> slope = {};  // from the constant up, times -log2(e)
  float floor = -std::numeric_limits<float>::infinity();
  bool squares = false;

 private:
  constexpr float at_most_limit(float value) const { return value > limit ? limit : value; }

  // Unlike the C library's, this vectorizes and has the same bits everywhere. It is infinite from 127.5 up, and never
  // subnormal, which would be slow.
  static float power_of_two(float exponent) {
    const float biased = std::min(255.0F, std::max(2.0F, exponent + 127));
    const auto whole = static_cast<int32_t>(biased + 0.5F);  // NOLINT(bugprone-incorrect-roundings): it is positive
    const float x = std::min(1.0F, std::max(-1.0F, exponent - static_cast<float>(whole - 127))) * 0.69314718F;
    const float series =
        1 + x * (1 + x * (1 / 2.0F + x * (1 / 6.0F + x * (1 / 24.0F + x * (1 / 120.0F + x * (1 / 720.0F))))));
    return series * std::bit_cast<float>(whole << 23);
  }
};

Gate make_gate(const nybble_gate& gate);

}  // namespace nybble::impl
