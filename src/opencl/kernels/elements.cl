// What every kernel shares: the device's dialect, and x, y, c and the bias in any type, without cl_khr_fp16.

// Only multiply_add may fuse, or a row's bits could differ between kernels.
#pragma OPENCL FP_CONTRACT OFF
#if HAS_FMA
#define multiply_add(a, b, c) fma(a, b, c)
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

// A GPU keeps an array in registers only if every index is a constant. A CPU would only take longer to compile.
#if IS_CPU
#define UNROLL _Pragma("unroll 1")
#else
#define UNROLL _Pragma("unroll")
#endif
#define INLINE __attribute__((always_inline)) static inline

#ifndef SUB_GROUP
#define SUB_GROUP 0
#define ASK_FOR_SUB_GROUP
#elif defined(cl_intel_required_subgroup_size)
#define ASK_FOR_SUB_GROUP __attribute__((intel_reqd_sub_group_size(SUB_GROUP)))
#elif defined(cl_qcom_reqd_sub_group_size)
#pragma OPENCL EXTENSION cl_qcom_reqd_sub_group_size : enable
#define ASK_FOR_SUB_GROUP __attribute__((qcom_reqd_sub_group_size("half")))
#else
#define ASK_FOR_SUB_GROUP
#endif
#if SUB_GROUP && defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define WORK_GROUP __attribute__((reqd_work_group_size(THREADS, 1, 1))) ASK_FOR_SUB_GROUP

// Sums count in this unit, which leaves room for terms that cancel and for a small alpha.
#define SUM_UNIT 0x1p12f

INLINE float load_element(global const uchar* row, int type, int column) {
  if (type == TYPE_F32) return ((global const float*)row)[column];
  if (type == TYPE_F16) return vload_half(column, (global const half*)row);
  return as_float((uint)((global const ushort*)row)[column] << 16);
}

INLINE void store_element(global uchar* row, int type, int column, float value) {
  if (type == TYPE_F32) {
    ((global float*)row)[column] = value;
  } else if (type == TYPE_F16) {
    vstore_half_rte(value, column, (global half*)row);
  } else {
    const uint bits = as_uint(value);
    ((global ushort*)row)[column] = (isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

// Four aligned elements. Loading and converting are apart, so that other work can hide the wait between them.
INLINE uint4 load_bits(global const uchar* row, int type, uint index) {
  if (type == TYPE_F32) return ((global const uint4*)row)[index];
  return (uint4)(((global const uint2*)row)[index], 0, 0);
}

INLINE float4 widen(uint4 bits, int type) {
  if (type == TYPE_F32) return as_float4(bits);
  const uint2 pairs = bits.xy;
  if (type == TYPE_F16) return vload_half4(0, (const half*)&pairs);
  return as_float4((uint4)(pairs.x << 16, pairs.x & 0xffff0000, pairs.y << 16, pairs.y & 0xffff0000));
}

// The x that the stored columns multiply. A lane brings four columns at a time of a few evenly spaced tokens.
typedef struct {
  global const uchar* first_row;
  global const int* column_map;
  long stride;
  int last;  // later tokens repeat this one, and their results are dropped
  int type;
  int columns;
  int vector_columns;  // those before this lie in aligned vectors
} Activations;

INLINE Activations activations_of(global const uchar* x, global const uchar* blob, Matrix w, Call call,
                                  long first_token, int spacing) {
  const long first = min(first_token, call.tokens - 1);
  const Activations activations = {x + call.x.offset + first * call.x.row_stride,
                                   w.column_map != 0 ? (global const int*)(blob + w.column_map) : 0,
                                   call.x.row_stride * spacing,
                                   (call.tokens - 1 - first) / spacing,
                                   call.x.type,
                                   w.columns,
                                   w.column_map == 0 && call.x.has_vectors ? w.columns & ~3 : 0};
  return activations;
}

INLINE void load_tokens(Activations x, int type, int tokens, uint column, uint4* bits) {
  global const uchar* at = x.first_row + (ulong)column * (type == TYPE_F32 ? 4 : 2);
  UNROLL for (int token = 0; token < tokens; ++token) {
    bits[token] = load_bits(at, type, 0);
    if (token < x.last) at += x.stride;
  }
}

// These two test the type once for all tokens.
INLINE void fetch_x(Activations x, int tokens, int column, uint4* bits) {
  if (column >= x.vector_columns) return;
  if (x.type == TYPE_F32) {
    load_tokens(x, TYPE_F32, tokens, column, bits);
  } else {
    load_tokens(x, TYPE_F16, tokens, column, bits);
  }
}

// Turns what fetch_x left into floats. What it could not load is gathered here, with zeros for padding.
INLINE void receive_x(Activations x, int tokens, int column, uint4* bits) {
  if (column >= x.vector_columns) {
#pragma unroll 1
    for (int at = column; at < column + 4; ++at) {
      const int input = at >= x.columns ? -1 : x.column_map ? x.column_map[at] : at;
      UNROLL for (int token = 0; token < tokens; ++token) {
        const float value = input < 0 ? 0 : load_element(x.first_row + min(token, x.last) * x.stride, x.type, input);
        bits[token] = (uint4)(bits[token].yzw, as_uint(value));
      }
    }
  } else if (x.type == TYPE_F16) {
    UNROLL for (int token = 0; token < tokens; ++token) bits[token] = as_uint4(widen(bits[token], TYPE_F16));
  } else if (x.type == TYPE_BF16) {
    UNROLL for (int token = 0; token < tokens; ++token) bits[token] = as_uint4(widen(bits[token], TYPE_BF16));
  }
}

// Negative if the pair has none.
INLINE int expert_of(global const uchar* ids, Call call, int pair) {
  ids += call.routing.ids;
  const long id = call.routing.has_int64_ids ? ((global const long*)ids)[pair] : ((global const int*)ids)[pair];
  return id >= 0 && id < call.routing.experts ? id : -1;
}

// Which of the caller's rows a stored one is.
INLINE int source_row(GateFormula gate, int row) {
  return gate.rows == GATE_HALVES ? row / 2 + row % 2 * gate.outputs : row;
}

// Unlike clamp, this keeps a NaN.
INLINE float within(float value, float least, float most) {
  return value > most ? most : value < least ? least : value;
}

INLINE float activate(GateFormula gate, float g) {
  g = within(g, gate.floor, gate.limit);
  const float square = fmin(g * g, MAX_GATE_SQUARE);
  float slope = gate.slope[5];
#pragma unroll
  for (int i = 4; i >= 0; --i) slope = multiply_add(slope, square, gate.slope[i]);
  return g * (gate.squares ? g : 1) / (1 + exp2(g * slope));
}

INLINE float apply_gate(GateFormula gate, float g, float u) {
  return activate(gate, g) * (within(u, -gate.limit, gate.limit) + gate.up_offset);
}

INLINE float plus_c(float value, global const uchar* c, Call call, long token, int output) {
  if (call.c.type == 0) return value;
  return value + call.beta * load_element(c + call.c.offset + token * call.c.row_stride, call.c.type, output);
}

INLINE float plus_bias(float value, global const uchar* bias, Call call, int row) {
  if (call.bias.type == 0) return value;
  return value + load_element(bias + call.bias.offset, call.bias.type, source_row(call.gate, row));
}

// A kernel can neither refuse nor stop, so a blob that is not the descriptor's turns every result into NaN.
INLINE float if_stamped(global const uchar* blob, Matrix w, float result) {
  return w.stamp == 0 || *(global const long*)(blob + w.stamp) == w.wanted_stamp ? result : NAN;
}

// With a gate's rows, an even row's lane also finishes the next, whose sum is `partner`.
INLINE void finish(global uchar* y, global const uchar* c, global const uchar* bias, Call call, long token, int row,
                   float sum, float partner) {
  float value = plus_bias(plus_c(call.alpha * sum * SUM_UNIT, c, call, token, row), bias, call, row);
  if (call.gate.rows == GATE_UNGATED) {
    value = activate(call.gate, value);
  } else if (call.gate.rows != 0) {
    if (row % 2 == 1) return;
    value = apply_gate(call.gate, value, plus_bias(call.alpha * partner * SUM_UNIT, bias, call, row + 1));
    row /= 2;
  }
  store_element(y + call.y.offset + token * call.y.row_stride, call.y.type, row, value);
}
