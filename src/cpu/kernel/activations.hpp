// Turns a token's row of x into blocks. Every way in which x can be awkward ends here.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa, int Columns>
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
    read(job, job.x.row(token), index * width, values);
    fill(job, values, block);
  }

 private:
  static constexpr int width = Columns;
  using Values = float[width];

  template <class Block>
  static void prepare_as(const Job& job, int64_t token, Range blocks) {
    std::byte* out = job.blocks + token * job.token_bytes();
    for (int64_t block = blocks.first; block < blocks.end; ++block) {
      make(job, token, block, *reinterpret_cast<Block*>(out + block * job.x_block_bytes()));
    }
  }

  // Columns that the block does not have read as 0.
  [[gnu::always_inline]] static void read(const Job& job, const std::byte* row, int64_t first, Values& values) {
    const int64_t count = std::min<int64_t>(width, job.format.k - first);
    const DType dtype = job.x.dtype;
    if (job.column_map == nullptr && count == width)
      return to_floats<Isa, width>(dtype, row + first * size_of(dtype), values);
    std::memset(values, 0, sizeof values);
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
      for (int i = 0; i < width; i += half_block_columns) {
        const auto two_words = std::bit_cast<std::array<uint64_t, 2>>(evens_first(parts[part] + i));
        for (int j = 0; j < 2; ++j) store_vector(block.words[i / word_columns + j][part], two_words[j]);
      }
      block.starts[part] = -bias * (part == 0 ? high_sum : sum - radix * high_sum);
    }
    float scale = finite ? 1 / sum_unit / factor : std::numeric_limits<float>::quiet_NaN();
    if constexpr (Parts == 1) {
      scale = std::bit_cast<float>((std::bit_cast<uint32_t>(scale / extra_unit(Activations::int8)) + 2) & ~3U);
      block.starts[0] += std::bit_cast<int32_t>(float_base);
    }
    block.scale = scale * job.levels.step;
    block.minus_base = Parts == 1 ? -float_base * block.scale : 0;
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

  // Adding the base rounds.
  [[gnu::always_inline]] static int32_t to_whole(float value) {
    return static_cast<int32_t>(std::bit_cast<uint32_t>(value + float_base) - std::bit_cast<uint32_t>(float_base));
  }

  [[gnu::always_inline]] static auto evens_first(const int8_t* sixteen) {
    typedef int8_t Bytes __attribute__((vector_size(16)));
    const auto bytes = load_vector<Bytes>(sixteen);
    return __builtin_shufflevector(bytes, bytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  }
};

template <class Isa>
void prepare_blocks(const Job& job, int64_t token, Range blocks) {
  if (job.layout.block_columns == max_block_columns)
    return Preparer<Isa, max_block_columns>::prepare(job, token, blocks);
  Preparer<Isa, half_block_columns>::prepare(job, token, blocks);
}

}  // namespace nybble::impl::cpu
