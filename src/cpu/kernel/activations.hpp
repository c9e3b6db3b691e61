// Turns a token's row of x into blocks. Every way in which x can be awkward ends here.
#pragma once

#include "cpu/kernel/vectors.hpp"

namespace nybble::impl::cpu {

template <class Isa, int Columns>
class Preparer {
 public:
  static void prepare(const Job& job, int64_t token, Range blocks) {
    if (job.activations == Activations::f32) return prepare_floats(job, token, blocks);
    if constexpr (Isa::has_integers) {
      if (job.activations == Activations::int16) return prepare_integers<2>(job, token, blocks);
      prepare_integers<1>(job, token, blocks);
    }
  }

  // Calls store(index, block) for each. A block's steps all wait for each other, so each step is taken for a run of
  // blocks, which the processor can overlap.
  template <int Parts, class Store>
  [[gnu::always_inline]] static void round(const Job& job, int64_t token, Range blocks, const Store& store) {
    constexpr int64_t run_blocks = 16;
    alignas(64) Values values[run_blocks];
    int32_t largest[run_blocks];
    float factors[run_blocks];
    const std::byte* row = job.x.row(token);
    for (int64_t first = blocks.first; first < blocks.end; first += run_blocks) {
      const int64_t count = std::min(run_blocks, blocks.end - first);
      for (int64_t i = 0; i < count; ++i) read(job, row, (first + i) * width, values[i]);
      for (int64_t i = 0; i < count; ++i) largest[i] = largest_magnitude(values[i]);
      for (int64_t i = 0; i < count; ++i) factors[i] = choose_factor<Parts>(values[i], largest[i]);
      for (int64_t i = 0; i < count; ++i) {
        IntegerBlock<Parts> block;
        fill(job, values[i], factors[i], block);
        store(first + i, block);
      }
    }
  }

 private:
  static constexpr int width = Columns;
  using Values = float[width];
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;

  static void prepare_floats(const Job& job, int64_t token, Range blocks) {
    std::byte* out = job.blocks + token * job.token_bytes();
    for (int64_t index = blocks.first; index < blocks.end; ++index) {
      alignas(64) Values values;
      read(job, job.x.row(token), index * width, values);
      fill(values, *reinterpret_cast<FloatBlock*>(out + index * job.x_block_bytes()));
    }
  }

  template <int Parts>
  static void prepare_integers(const Job& job, int64_t token, Range blocks) {
    constexpr int64_t bytes = block_bytes(Parts == 2 ? Activations::int16 : Activations::int8, width);
    std::byte* out = job.blocks + token * job.token_bytes();
    round<Parts>(job, token, blocks, [out](int64_t index, const IntegerBlock<Parts>& block) {
      std::memcpy(out + index * bytes, &block, bytes);
    });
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

  static void fill(const Values& values, FloatBlock& block) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < width; ++i) sum += block.values[i] = values[i] / sum_unit;
    block.sum = sum;
  }

  template <int Parts>
  [[gnu::always_inline]] static void fill(const Job& job, const Values& values, float factor,
                                          IntegerBlock<Parts>& block) {
    constexpr int radix = IntegerBlock<Parts>::radix;
    constexpr int largest = IntegerBlock<Parts>::largest;
    const bool finite = factor != 0;
    alignas(64) int32_t highs[width];
    alignas(64) int32_t lows[width];
    Ints high_sums = {};
    Ints sums = {};
    NYBBLE_UNROLLED for (int i = 0; i < width; i += Isa::lanes) {
      // Whatever the caller's rounding mode, no part may leave its range.
      const Ints nearest = to_whole(load_vector<Floats>(values + i) * factor) & -static_cast<int32_t>(finite);
      const Ints capped = nearest < largest ? nearest : largest;
      const Ints whole = capped > -largest ? capped : -largest;
      const Ints high = Parts == 1 ? whole : over_radix(whole + largest) - 127;
      store_vector(highs + i, high);
      store_vector(lows + i, whole - radix * high);
      high_sums += high;
      sums += whole;
    }
    const int32_t high_sum = reduce(high_sums, Add());
    const int32_t sum = reduce(sums, Add());
    int8_t parts[2][width];
#pragma omp simd
    for (int i = 0; i < width; ++i) {
      parts[0][i] = static_cast<int8_t>(highs[i]);
      parts[1][i] = static_cast<int8_t>(lows[i]);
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

  // As bits, which are in the order of magnitudes. The floor keeps the factor and its inverse normal numbers.
  [[gnu::always_inline]] static int32_t largest_magnitude(const Values& values) {
    auto largest = broadcast<Ints>(std::bit_cast<int32_t>(0x1p-96F));
    NYBBLE_UNROLLED for (int i = 0; i < width; i += Isa::lanes) {
      largest = Max()(largest, load_vector<Ints>(values + i) & 0x7fffffff);
    }
    return reduce(largest, Max());
  }

  // What brings the largest value to the largest whole number; or the power of two below that, if it leaves nothing to
  // round. It is 0 if a value is not finite.
  template <int Parts>
  [[gnu::always_inline]] static float choose_factor(const Values& values, int32_t largest) {
    if (largest >= 0x7f800000) return 0;
    const float tight = IntegerBlock<Parts>::largest / std::bit_cast<float>(largest);
    const auto power_of_two = std::bit_cast<float>(std::bit_cast<int32_t>(tight) & 0x7f800000);
    Ints rounded = {};
    NYBBLE_UNROLLED for (int i = 0; i < width; i += Isa::lanes) {
      const Floats scaled = load_vector<Floats>(values + i) * power_of_two;
      rounded += __builtin_convertvector(to_whole(scaled), Floats) != scaled;
    }
    return reduce(rounded, Add()) != 0 ? tight : power_of_two;
  }

  // Rounds down, for numbers from 0 to 65535.
  [[gnu::always_inline]] static Ints over_radix(Ints numbers) { return Ints(Words(numbers) * 0x8081 >> 23); }

  // Adding the base rounds.
  [[gnu::always_inline]] static Ints to_whole(Floats values) {
    return Ints(Words(values + float_base) - std::bit_cast<uint32_t>(float_base));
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
