/* A quantized matrix on the host, in one plain layout: what files are read into and devices are packed from. */
#pragma once

#include <nybble/types.h>

/* N outputs by K inputs. A weight is a code of 4, 5, 6 or 8 bits, and a group of one row's inputs shares the rest:
 *
 *   scale * (code - zero)    integer zero points, as in GPTQ, AWQ and Q4_0
 *   scale * code + offset    offsets, as in Q4_K and MLX
 *   scale * table[code]      a table of 16 levels, as in MXFP4 and NF4
 *   scale * code             float codes, as in FP8
 *
 * Each operation is in f32. */
typedef struct nybble_matrix nybble_matrix;

/* As a group size or a scale span: there is one for the row. */
#define NYBBLE_WHOLE_ROW 0

typedef int32_t nybble_subscale_type;
enum {
  NYBBLE_SUBSCALE_NONE = 0,
  NYBBLE_SUBSCALE_INT8 = 1,
  NYBBLE_SUBSCALE_E4M3 = 2, /* the 8-bit float whose largest value is 448 */
  NYBBLE_SUBSCALE_E8M0 = 3  /* 2^(byte - 127) */
};

/* A matrix as dense row-major arrays. Codes follow each other from the lowest bit up, so two nibbles share a byte with
 * the first in its low half. Every row starts on a new byte. The arrays need no alignment. */
typedef struct nybble_arrays {
  size_t struct_size;
  int64_t n;
  int64_t k;
  int64_t group_size; /* a multiple of 16, any size from k up, or NYBBLE_WHOLE_ROW; the last may be short */
  int64_t groups;     /* 0: as many as k and group_size make */
  nybble_dtype scale_type;
  bool signed_codes;    /* codes and zeros are two's complement */
  const uint8_t* codes; /* [n, k], of code_bits each */
  const void* scales;   /* [n, groups] */

  /* At most one of these four. With none, every zero point is half the number of codes, or 0 if signed. */
  const uint8_t* zeros;    /* [n, groups], like the codes */
  const void* float_zeros; /* like the scales; a group's offset is -scale * zero, as in ONNX */
  const void* offsets;     /* like the scales */
  const float* table;      /* [16] */

  const int32_t* group_index; /* [k], each input's group, as for act-order; null: input / group_size */
  int64_t code_row_stride;    /* in bytes, for rows that are padded to whole groups, as in ONNX */

  /* Scales in two levels, as in Q4_K and NVFP4. `scales` is then [n, ceil(groups / scale_span)], and a group's scale is
   * its subscale times, or divided by, the one that it shares. Offsets follow suit. */
  nybble_subscale_type subscale_type;
  const uint8_t* subscales;  /* [n, groups] */
  const uint8_t* suboffsets; /* [n, groups], if there are offsets */
  int64_t scale_span;        /* in groups, or NYBBLE_WHOLE_ROW */
  bool scales_divide;
  uint8_t unused[7];

  int32_t code_bits; /* 4, 5, 6 or 8; 0 means 4. With 5, groups are multiples of 32 */
  bool float_codes;  /* they are E4M3 numbers of 8 bits, and none is NaN */
} nybble_arrays;
#define NYBBLE_ARRAYS_INIT                                                                                         \
  {                                                                                                                \
    sizeof(nybble_arrays), 0, 0, NYBBLE_WHOLE_ROW, 0, NYBBLE_F16, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, \
        NYBBLE_CONTIGUOUS, NYBBLE_SUBSCALE_NONE, NULL, NULL, 1, false, {0}, 4, false                               \
  }

/* Copies the arrays. Groups that `group_index` never names are dropped, and so is an index that says no more than
 * `group_size` does. */
NYBBLE_API nybble_status nybble_matrix_create(const nybble_arrays* arrays, nybble_matrix** matrix);
NYBBLE_API void nybble_matrix_free(nybble_matrix* matrix);

/* Copies n rows of blocks, as a GGUF file or a ggml tensor holds them. `type` is "Q4_0", "Q4_1", "Q4_K", "IQ4_NL",
 * "IQ4_XS", "MXFP4", "NVFP4", "Q5_0", "Q5_1", "Q5_K", "Q6_K" or "Q8_0". */
NYBBLE_API nybble_status nybble_matrix_from_gguf(const char* type, const void* blocks, size_t bytes, int64_t n,
                                                 int64_t k, const nybble_threads* threads, nybble_matrix** matrix);

/* The matrix's own arrays, valid while it lives. One group over the row is reported as NYBBLE_WHOLE_ROW.
 * Codes of more than 4 bits are NYBBLE_UNSUPPORTED here, so that they are never taken for nibbles. */
NYBBLE_API nybble_status nybble_matrix_arrays(const nybble_matrix* matrix, nybble_arrays* arrays);

/* The same for codes of any width, in a program that looks at `code_bits` and `float_codes`. */
NYBBLE_API nybble_status nybble_matrix_wide_arrays(const nybble_matrix* matrix, nybble_arrays* arrays);

/* Writes the weights to an [n, k] host view: each is its f32 value, rounded if the view's type is narrower. */
NYBBLE_API nybble_status nybble_matrix_dequantize(const nybble_matrix* matrix, const nybble_view* weights,
                                                  const nybble_threads* threads);

/* Outputs, or inputs, from `begin` up to `end`. A slice of K may cut through groups. */
NYBBLE_API nybble_status nybble_matrix_slice_n(const nybble_matrix* matrix, int64_t begin, int64_t end,
                                               nybble_matrix** slice);
NYBBLE_API nybble_status nybble_matrix_slice_k(const nybble_matrix* matrix, int64_t begin, int64_t end,
                                               nybble_matrix** slice);

/* Stacks matrices along N, as for a fused q/k/v. They must be of one kind and width, with one table, and group their
 * inputs alike. Where they differ otherwise, the result has plain f32 scales, unsigned codes or explicit zeros, so that
 * no weight changes. */
NYBBLE_API nybble_status nybble_matrix_join(const nybble_matrix* const* parts, size_t count, nybble_matrix** joined);

typedef struct nybble_quantize_options {
  size_t struct_size;
  int64_t group_size;
  nybble_dtype scale_type; /* f16 gives way to bf16 if a group of wider weights is too small for it */
  bool zero_points;
  bool search_scales; /* for the least squared error; otherwise the levels just span each group's range */
  const nybble_threads* threads;
  /* [1, k] on the host: how much the search minds each input's errors, ideally its mean square. Null: all alike. */
  const nybble_view* importance;
  int32_t code_bits; /* as in nybble_arrays */
} nybble_quantize_options;
#define NYBBLE_QUANTIZE_OPTIONS_INIT \
  { sizeof(nybble_quantize_options), 128, NYBBLE_F16, false, true, NULL, NULL, 4 }

/* Rounds an [n, k] host view of finite weights to integer codes. */
NYBBLE_API nybble_status nybble_quantize(const nybble_view* weights, const nybble_quantize_options* options,
                                         nybble_matrix** matrix);
