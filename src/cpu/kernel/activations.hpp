// Turns a token's row of x into blocks. Every way in which x can be awkward ends here.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa>
class Preparer {
 public:
  static void prepare(const Job& job, int64_t token, Range blocks) {
    if (job.activations == Activations::f32) return prepare_as<FloatBlock>(job, token, blocks);
    if constexpr (Isa::has_integers) {
      if (job.activations == Activations::int16) return prepare_as<IntegerBlock<2>>(job, token, blocks);
      prepare_as<IntegerBlock<1>>(job, token, blocks);
    }
  }

  template <class Block>
  [[gnu::always_inline]] static void make(const Job& job, int64_t token, int64_t index, Block& block) {
    alignas(64) Values values;
    read(job, job.x.row(token), index * job.layout.block_columns, values);
    fill(job, values, block);
  }

 private:
  static constexpr int width = max_block_columns;
  using Values = float[width];

  template <class Block>
  static void prepare_as(const Job& job, int64_t token, Range blocks) {
    auto* out = reinterpret_cast<Block*>(job.blocks + token * job.token_bytes());
    for (int64_t block = blocks.first; block < blocks.end; ++block) make(job, token, block, out[block]);
  }

  // Columns that the block does not have read as 0.
  [[gnu::always_inline]] static void read(const Job& job, const std::byte* row, int64_t first, Values& values) {
    const int64_t count = std::min<int64_t>(job.layout.block_columns, job.format.k - first);
    const DType dtype = job.x.dtype;
    if (job.column_map == nullptr && count == width)
      return to_floats<Isa, width>(dtype, row + first * size_of(dtype), values);
    std::memset(values, 0, sizeof values);
    if (job.column_map == nullptr && count == width / 2)
      return to_floats<Isa, width / 2>(dtype, row + first * size_of(dtype), values);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t input = job.column_map != nullptr ? job.column_map[first + i] : first + i;
      if (input != no_input) values[i] = load(dtype, row, input);
    }
  }

  static void fill(const Job& /*job*/, const Values& values, FloatBlock& block) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < width; ++i) sum += block.values[i] = values[i] / sum_unit;
    block.sum = sum;
  }

  template <int Parts>
  [[gnu::always_inline]] static void fill(const Job& job, const Values& values, IntegerBlock<Parts>& block) {
    constexpr int radix = IntegerBlock<Parts>::radix;
    constexpr int largest = IntegerBlock<Parts>::largest;
    const float factor = choose_factor(values, largest);
    const bool finite = factor != 0;
    int8_t parts[2][width];
    int32_t high_sum = 0;
    int32_t sum = 0;
#pragma omp simd reduction(+ : high_sum, sum)
    for (int i = 0; i < width; ++i) {
      // Whatever the caller's rounding mode, no part may leave its range.
      const int32_t nearest = to_whole(values[i] * factor) & -static_cast<int32_t>(finite);
      const int32_t whole = nearest > largest ? largest : nearest < -largest ? -largest : nearest;
      const int32_t high = Parts == 1 ? whole : over_radix(whole + largest) - 127;
      parts[0][i] = static_cast<int8_t>(high);
      parts[1][i] = static_cast<int8_t>(whole - radix * high);
      high_sum += high;
      sum += whole;
    }

    const int32_t bias = job.levels.codes == Codes::nibbles ? 8 : Isa::byte_bias;
    for (int part = 0; part < Parts; ++part) {
      for (int i = 0; i < width; i += 16) store_vector(block.parts[part] + i, evens_first(parts[part] + i));
      block.starts[part] = -bias * (part == 0 ? high_sum : sum - radix * high_sum);
    }
    const float scale = finite ? 1 / sum_unit / factor : std::numeric_limits<float>::quiet_NaN();
    block.scale = scale * job.levels.step;
    block.sum = static_cast<float>(sum) * scale;
  }

  // What brings the largest value to `limit`; or the power of two below that, if it leaves nothing to round. It is 0 if
  // a value is not finite.
  [[gnu::always_inline]] static float choose_factor(const Values& values, float limit) {
    // Magnitudes are in the order of their bits. The floor keeps the factor and its inverse normal numbers.
    auto largest = std::bit_cast<int32_t>(0x1p-96F);
#pragma omp simd reduction(max : largest)
    for (const float value : values) {
      const int32_t magnitude = std::bit_cast<int32_t>(value) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
    if (largest >= 0x7f800000) return 0;

    const float tight = limit / std::bit_cast<float>(largest);
    const auto power_of_two = std::bit_cast<float>(std::bit_cast<int32_t>(tight) & 0x7f800000);
    int32_t rounded = 0;
#pragma omp simd reduction(| : rounded)
    for (const float value : values) {
      rounded |= static_cast<int32_t>(static_cast<float>(to_whole(value * power_of_two)) != value * power_of_two);
    }
    return rounded != 0 ? tight : power_of_two;
  }

  // Rounds down, for numbers from 0 to 65535.
  [[gnu::always_inline]] static int32_t over_radix(int32_t number) {
    return static_cast<int32_t>(static_cast<uint32_t>(number) * 0x8081 >> 23);
  }

  // Floats near this number are 1 apart, so adding it rounds.
  [[gnu::always_inline]] static int32_t to_whole(float value) {
    constexpr float shifter = 0x1.8p23F;
    return static_cast<int32_t>(std::bit_cast<uint32_t>(value + shifter) - std::bit_cast<uint32_t>(shifter));
  }

  [[gnu::always_inline]] static auto evens_first(const int8_t* sixteen) {
    typedef int8_t Bytes __attribute__((vector_size(16)));
    const auto bytes = load_vector<Bytes>(sixteen);
    return __builtin_shufflevector(bytes, bytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  }
};

}  // namespace nybble::impl::cpu
