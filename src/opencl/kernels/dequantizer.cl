// From the layout of core/tiles.hpp to f32 weights. Every vector here is a quad: four neighbouring rows.
//
// The dequantizer and the BITS of a code are choices of the build. Types, zero points and subscales are read once for a
// group, so they are not.
#define FUSED_DEQUANTIZER 1   // integer zero points with 16-bit scales: two operations for a weight
#define AFFINE_DEQUANTIZER 2  // any zero points or offsets: three
#define TABLE_DEQUANTIZER 3
#define FLOAT8_DEQUANTIZER 4

// The fewest columns that fill whole words, in eights, and those words. See core/wide_codes.hpp.
#define RUN_EIGHTS (BITS == 5 ? 4 : BITS == 6 ? 2 : 1)
#define RUN_WORDS (RUN_EIGHTS * BITS / 4)
#define WIDE (BITS > 4)
#define SPARE_BITS (8 - BITS)

#if IMAGE
#define CODES read_only image1d_buffer_t
#else
#define CODES global const uint4* restrict
#endif

#define KERNEL_ARGUMENTS                                                                                               \
  CODES codes, global const uchar *restrict blob, global const uchar *restrict x, global uchar *y,                     \
      global const uchar *c, global const uchar *restrict bias, global const uchar *restrict ids, const float16 table, \
      Matrix w, Call call

#define TILE_QUADS 8

INLINE Matrix matrix_of_expert(Matrix w, long offset) {
  w.codes += offset;
  w.groups += offset;
  if (w.column_map != 0) w.column_map += offset;
  return w;
}

// Where a quad's data start. One past the last tile repeats a quad of it.
typedef struct {
  long codes;  // in vectors
  global const uchar* groups;
  uint in_tile;
} Origin;

INLINE Origin origin_of(global const uchar* blob, Matrix w, uint index) {
  const uint tile = min(index / TILE_QUADS, (w.rows - 1U) / (4 * TILE_QUADS));
  const uint in_tile = index % TILE_QUADS;
  const Origin origin = {((w.codes + tile * w.tile_code_bytes) >> 4) + in_tile,
                         blob + w.groups + tile * w.tile_group_bytes, in_tile};
  return origin;
}

typedef struct {
  uint4 words[RUN_WORDS];
} Run;

// The one that holds a column, or one of those that follow it.
INLINE Run load_run(CODES codes, Origin origin, uint column, int following) {
  const uint first = column / (8 * RUN_EIGHTS) * (RUN_WORDS * TILE_QUADS);
  Run run;
  UNROLL for (int i = 0; i < RUN_WORDS; ++i) {
    const int word = following * RUN_WORDS + i;
#if IMAGE
    run.words[i] = read_imageui(codes, (int)(origin.codes + first + word * TILE_QUADS));
#else
    run.words[i] = (codes + origin.codes + first)[word * TILE_QUADS];
#endif
  }
  return run;
}

// Eight columns. Wide codes are the top bits of bytes, and nibbles are the same word twice.
typedef struct {
  uint4 evens;
  uint4 odds;
} Eight;

// As WideRun::expand.
INLINE uint4 expand(const Run* run, int word) {
  if (word < RUN_WORDS) return run->words[word];
  const int start = (word - RUN_WORDS) * BITS;
  uint4 bytes = 0;
  UNROLL for (int from = 0; from < RUN_WORDS; ++from) {
    const int first = max(from * SPARE_BITS - start, 0);
    const int end = min((from + 1) * SPARE_BITS - start, BITS);
    if (first >= end) continue;
    const uint mask = (((1U << end) - (1U << first)) << SPARE_BITS) * 0x01010101U;
    bytes |= run->words[from] << ((from + 1) * SPARE_BITS - start) & mask;
  }
  return bytes;
}

INLINE Eight eight_at(const Run* run, uint column) {
  Eight eight = {run->words[0], run->words[WIDE]};
  UNROLL for (int i = 1; i < RUN_EIGHTS; ++i) {
    if (column / 8 % RUN_EIGHTS != i) continue;
    eight.evens = expand(run, 2 * i);
    eight.odds = expand(run, 2 * i + 1);
  }
  return eight;
}

// A group as it lies in memory.
typedef struct {
  uint4 scales;
  uint4 offsets;
  uint zeros;  // a byte for each row, which for 4 bits it shares with another
  uint subscales;
  uint suboffsets;
} Group;

INLINE uint divide(uint dividend, Divisor by) { return (ulong)dividend * by.reciprocal >> by.shift; }

// That the fused dequantizer's scales are short is worth telling the compiler.
INLINE int scale_type_of(Matrix w) {
  return DEQUANTIZER != FUSED_DEQUANTIZER ? w.scale_type : w.scale_type == TYPE_F16 ? TYPE_F16 : TYPE_BF16;
}
INLINE bool has_offsets(Matrix w) { return DEQUANTIZER == AFFINE_DEQUANTIZER && w.has_offsets; }
INLINE bool has_subscales(Matrix w) { return DEQUANTIZER != FUSED_DEQUANTIZER && w.subscale_type != 0; }

INLINE Group load_group(Matrix w, Origin origin, uint column) {
  const uint own = divide(column / 16, w.group_steps);
  const uint fine = own * TILE_QUADS + origin.in_tile;
  const uint coarse = has_subscales(w) ? divide(column / 16, w.span_steps) * TILE_QUADS + origin.in_tile : fine;
  const uint middles = WIDE ? 0x01010101U << (BITS - 1) : 0x88888888;
  Group group = {load_bits(origin.groups, scale_type_of(w), coarse), (uint4)0, has_offsets(w) ? 0 : middles, 0, 0};
  if (DEQUANTIZER != TABLE_DEQUANTIZER && w.has_zeros) {
    group.zeros = ((global const uint*)(origin.groups + w.zeros))[WIDE ? fine : own * 4 + origin.in_tile % 4];
  }
  if (has_offsets(w)) group.offsets = load_bits(origin.groups + w.offsets, w.scale_type, coarse);
  if (has_subscales(w)) group.subscales = ((global const uint*)(origin.groups + w.subscales))[fine];
  if (has_subscales(w) && has_offsets(w)) group.suboffsets = ((global const uint*)(origin.groups + w.suboffsets))[fine];
  return group;
}

INLINE uint4 bytes_of(uint word) { return (uint4)(word, word >> 8, word >> 16, word >> 24) & 0xff; }

INLINE float4 subscale_values(uint word, int type) {
  if (type == SUBSCALE_INT8) return convert_float4(as_char4(word));
  if (type == SUBSCALE_E8M0) return as_float4(max(bytes_of(word) << 23, (uint4)(1 << 22)));
  // The low seven bits line up with the top of an f16 whose exponent is 8 too small. All ones is NaN.
  const uint4 bytes = bytes_of(word);
  const uint4 halves = (bytes & 0x80) << 8 | (bytes & 0x7f) << 7 | (as_uint4((bytes & 0x7f) == 0x7f) & 0x7e00);
  return widen((uint4)(halves.even | halves.odd << 16, 0, 0), TYPE_F16) * 0x1p8f;
}

// As Format::affine has them: a weight is scale * (level - zero) + offset.
typedef struct {
  float4 scale;
  float4 offset;
  uint4 zero;
} Affine;

INLINE float4 refine(Matrix w, uint4 coarse_bits, uint fine_bits) {
  const float4 coarse = widen(coarse_bits, scale_type_of(w));
  if (!has_subscales(w)) return coarse;
  const float4 fine = subscale_values(fine_bits, w.subscale_type);
  if (w.scales_divide) return fine / coarse;
  return fine * coarse;
}

INLINE Affine affine_of(Matrix w, Origin origin, Group group) {
  Affine affine = {refine(w, group.scales, group.subscales), (float4)-0.0f,
                   WIDE ? bytes_of(group.zeros) : bytes_of(group.zeros >> (origin.in_tile & 4)) & 15};
  if (has_offsets(w)) {
    affine.offset = refine(w, group.offsets, group.suboffsets);
    if (w.float_zeros) affine.offset *= -affine.scale;
  }
  return affine;
}

// One mask and one OR put a code into the mantissa of a float, which is then base + code / SUM_UNIT. There are two
// such places, so that a word needs only three rotations. Either float has at most 12 significant bits, so its product
// with a 16-bit scale is exact, and one multiply-add removes base and zero and applies the scale. A wide code
// takes the low place, and the bits below it as a fraction.
typedef struct {
  float4 scale;
  float4 offset;
  float4 low_addend;
  float4 high_addend;
  uint low_base;
  uint high_base;
} Dequantizer;

INLINE Dequantizer dequantizer_of(Matrix w, Origin origin, Group group) {
  const Affine affine = affine_of(w, origin, group);
  const float4 low = -as_float4(affine.zero << (16 - BITS) | as_uint(w.low_base));
  const float4 high = low + (LOW_BASE - HIGH_BASE);
  const float4 factor = DEQUANTIZER == FUSED_DEQUANTIZER ? affine.scale : (float4)1;
  const float level_unit = DEQUANTIZER == FLOAT8_DEQUANTIZER ? 0x1p8f / SUM_UNIT : 1 << (BITS - 4);
  const Dequantizer dequantizer = {
      affine.scale * level_unit, affine.offset * (1 / SUM_UNIT), low * factor, high * factor, as_uint(w.low_base),
      as_uint(w.high_base)};
  return dequantizer;
}

// Each entry has a bank of its own, so no lookup waits for another. A barrier must follow.
INLINE void share_levels(local float* levels, float16 table) {
  if (DEQUANTIZER == TABLE_DEQUANTIZER && get_local_id(0) == 0) vstore16(table, 0, levels);
}

INLINE float4 look_up(local const float* levels, uint4 words, int nibble) {
  const uint4 code = words >> 4 * nibble & 15;
  return (float4)(levels[code.x], levels[code.y], levels[code.z], levels[code.w]);
}

// One column's wide codes, with their bytes' lowest bits at `place`.
INLINE uint4 rotate_bytes(Eight eight, int column, int place) {
  return rotate(column % 2 == 0 ? eight.evens : eight.odds, (uint4)((place - column / 2 * 8) & 31));
}

// Over 2^8. Shifted bits alone would be subnormal floats, which a device may flush. So all get a leading one, and the
// smallest lose it.
INLINE float4 float8_levels(Eight eight, int column) {
  const uint4 bits = rotate_bytes(eight, column, 20);
  const float4 magnitude = as_float4(bits & 0x07f00000 | 0x38000000);
  return as_float4(as_uint4(min(magnitude, 2 * magnitude - 0x1p-14f)) | bits << 4 & 0x80000000);
}

// The weights of one of eight columns, over SUM_UNIT. A table's `levels` must be over that already.
INLINE float4 dequantize_column(Dequantizer dequantizer, local const float* levels, Eight eight, int column) {
  if (DEQUANTIZER == FLOAT8_DEQUANTIZER) return dequantizer.scale * float8_levels(eight, column);
  if (WIDE) {
    const uint4 bits = rotate_bytes(eight, column, 8) & (0xff00 << SPARE_BITS & 0xff00) | dequantizer.low_base;
    return multiply_add(as_float4(bits) + dequantizer.low_addend, dequantizer.scale, dequantizer.offset);
  }
  const uint4 words = eight.evens;
  if (DEQUANTIZER == TABLE_DEQUANTIZER) return dequantizer.scale * look_up(levels, words, column);
  const bool high = (column & 1) == 0;
  const uint4 rotated = rotate(words, (uint4)(4 * (3 + high - column) & 31));
  const float4 biased =
      as_float4(high ? rotated & 0xf0000 | dequantizer.high_base : rotated & 0xf000 | dequantizer.low_base);
  const float4 addend = high ? dequantizer.high_addend : dequantizer.low_addend;
  if (DEQUANTIZER == FUSED_DEQUANTIZER) return multiply_add(biased, dequantizer.scale, addend);
  return multiply_add(biased + addend, dequantizer.scale, dequantizer.offset);
}

// A quad's sums, plus its weights of four columns times one token's x.
INLINE float4 add_products(const float4* weights, float4 x, float4 sums) {
  sums = multiply_add(weights[0], (float4)x.x, sums);
  sums = multiply_add(weights[1], (float4)x.y, sums);
  sums = multiply_add(weights[2], (float4)x.z, sums);
  return multiply_add(weights[3], (float4)x.w, sums);
}
