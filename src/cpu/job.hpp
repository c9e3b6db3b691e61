// What a CPU kernel is given, and what it offers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include "core/column_map.hpp"
#include "core/operation.hpp"
#include "core/tiles.hpp"
#include "core/wide_codes.hpp"

namespace nybble::impl::cpu {

// The kernels are written in the words of the layout.
using namespace tiles;

inline constexpr int half_block_columns = max_block_columns / 2;

// Floats near this number are 1 apart. A sum that starts from its bits is already a float, so one multiply-add both
// converts and scales it. The base times the scale must be exact and finite for that. So the scales of int8 have two
// bits fewer, and count in a larger unit.
inline constexpr float float_base = 0x1.8p23F;
constexpr float extra_unit(Activations activations) { return activations == Activations::int8 ? 128 : 1; }

// One block of one token, as whole numbers. With two parts a number is 255 * high + low, so that 16-bit activations run
// on the 8-bit instructions that every CPU is fastest at, and no part is -128, which cannot be negated.
template <int Parts>
struct IntegerBlock {
  static constexpr int radix = 255;
  static constexpr int largest = Parts == 1 ? 127 : 127 * radix + 127;

  int32_t starts[Parts];  // of a part's products: they take out the bias of the levels
  float scale;
  float sum;
  float minus_base;  // with one part: -float_base * scale
  // Of each eight columns, first the even ones: a word's low nibbles.
  int8_t words[max_block_columns / word_columns][Parts][word_columns];
};

struct FloatBlock {
  float sum;
  float values[max_block_columns];
};

// A narrow block ends after its first half, so that more tokens fit in L2.
constexpr int64_t block_bytes(Activations activations, int64_t columns) {
  const int64_t unused = max_block_columns - columns;
  if (activations == Activations::f32) return int64_t{sizeof(FloatBlock)} - 4 * unused;
  return activations == Activations::int16 ? int64_t{sizeof(IntegerBlock<2>)} - 2 * unused
                                           : int64_t{sizeof(IntegerBlock<1>)} - unused;
}

// What a pass multiplies. Five and six bits have become bytes by then.
enum class Codes { nibbles, table, bytes, float8 };

// What the codes stand for. All levels are brought below 16, like those of nibbles, and the scales take the rest.
struct Levels {
  Codes codes = Codes::nibbles;
  float unit = 1;
  float step = 1;         // of the whole numbers that stand for levels
  bool fit_bytes = true;  // as FP4's and IQ4's do
  Table floats = {};      // these two for 4 bits
  std::array<int8_t, 16> bytes = {};
};

// Intel's processors follow each page by itself, and read two faster than one. On a Zen 4, that takes 70% longer.
enum class PrefetchOrder { two_halves, sequential };
PrefetchOrder fastest_prefetch_order();

struct Job {
  int64_t x_block_bytes() const { return block_bytes(activations, layout.block_columns); }
  int64_t token_bytes() const { return layout.blocks * x_block_bytes(); }
  bool has_centres() const { return format.family == Family::offset || format.has_zeros; }

  const std::byte* blob;
  const int32_t* column_map;  // null if every column is its own input
  const Format& format;
  Layout layout;
  Activations activations;
  Levels levels;
  PrefetchOrder prefetch_order = fastest_prefetch_order();
  View x = {};
  Epilogue epilogue = {};
  std::byte* blocks = nullptr;  // [token][block], unless the kernel has an order of its own; they count in sum_unit
};

struct Range {
  int64_t size() const { return end - first; }

  int64_t first;
  int64_t end;
};

// The tokens that are multiplied by a tile before the next is read.
inline constexpr int max_batch_tokens = 64;

// Every batch but the last is whole teams. One already hides the time of reading the weights once more.
inline constexpr int team_tokens = 16;

struct Kernel {
  const char* name;
  bool has_integers;
  void (*prepare)(const Job& job, int64_t token, Range blocks);
  void (*multiply)(const Job& job, Range tokens, Range tiles);
  // One row of y, from those of `results` whose places are not negative.
  void (*combine)(const View& results, std::span<const int32_t> places, const float* weights, const Epilogue& epilogue);
};

}  // namespace nybble::impl::cpu
