// What the host passes to kernels. This is both C++ and OpenCL C, and no struct has padding.
#ifdef __OPENCL_VERSION__
#define int32_t int
#define uint32_t uint
#define int64_t long
#else
#pragma once
#include <cstdint>
namespace nybble::impl::opencl {
#endif

enum { TYPE_F32 = 1, TYPE_F16 = 2, TYPE_BF16 = 3 };
enum { SUBSCALE_INT8 = 1, SUBSCALE_E4M3 = 2, SUBSCALE_E8M0 = 3 };

// The floats that codes are put into: see dequantizer.cl.
#define LOW_BASE 0x1p-1F   // for a code in bits 12 to 15
#define HIGH_BASE 0x1p-5F  // for one in bits 16 to 19

// A view of a buffer, in bytes.
typedef struct {
  int64_t offset;
  int64_t row_stride;
  int32_t type;         // 0 if there is none
  int32_t has_vectors;  // every row is aligned for four elements at once
} Array;

// See core/gate.hpp.
enum { GATE_HALVES = 1, GATE_UNGATED = 3 };
#define MAX_GATE_SQUARE 30.0F
typedef struct {
  int32_t rows;  // 0 if there is none
  int32_t outputs;
  float limit;
  float up_offset;
  float slope[6];
  float floor;
  int32_t squares;
} GateFormula;

// A routed product has a row of y for each pair, in the order of the ids.
typedef struct {
  int64_t ids;           // in their buffer
  int64_t expert_bytes;  // from one expert to the next
  int32_t experts;       // 0 for a dense product
  int32_t sharing;       // the pairs that share a row: of x, or when combining of y
  int32_t columns;       // of y
  int32_t has_int64_ids;
} Routing;

typedef struct {
  Array x;
  Array y;
  Array c;
  Array bias;
  int64_t tokens;
  float alpha;
  float beta;
  GateFormula gate;
  Routing routing;
} Call;

// Division as a multiplication and a shift.
typedef struct {
  uint32_t reciprocal;
  uint32_t shift;
} Divisor;

// The layout of core/tiles.hpp. Places are in bytes.
typedef struct {
  int64_t codes;  // in the buffer
  int64_t tile_code_bytes;
  int64_t groups;  // in the buffer
  int64_t tile_group_bytes;
  int64_t offsets;  // these four in a tile's groups, after its scales
  int64_t subscales;
  int64_t suboffsets;
  int64_t zeros;
  int64_t column_map;  // in the buffer; 0 if there is none
  int64_t stamp;       // in the buffer; 0 if the blob is the library's own
  int64_t wanted_stamp;
  Divisor group_steps;  // a step is 16 columns
  Divisor span_steps;
  int32_t rows;
  int32_t columns;
  int32_t scale_type;
  int32_t subscale_type;
  int32_t has_zeros;
  int32_t has_offsets;
  int32_t float_zeros;
  int32_t scales_divide;
  float low_base;  // an instruction holds one constant, so a mask and an OR merge only if the compiler cannot see these
  float high_base;
} Matrix;

#ifndef __OPENCL_VERSION__
}  // namespace nybble::impl::opencl
#endif
