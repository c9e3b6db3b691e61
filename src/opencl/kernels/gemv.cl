// The kernel for a few tokens, where the time is that of reading the weights once.
//
// A work-group takes an N block of QUADS quads and all of K. Its lanes form slices, which take WORDS times eight
// columns each in turn:
//
//            columns 0-31   32-63     ...   992-1023   1024-1055
//   quad 0   lane 0         lane 8          lane 248   lane 0          QUADS = 8, WORDS = 4, THREADS = 256
//   quad 1   lane 1         lane 9          lane 249   lane 1
//
// The lanes of a slice need the same x, so each loads a piece of four columns and they exchange them. Where a slice is
// a sub-group that is a broadcast, and elsewhere it goes through local memory. The number of tokens changes neither who
// adds what nor in which order, so a row has the bits of a lone call.
#define SLICES (THREADS / QUADS)
#define PIECES (2 * WORDS)
#define SLICE_COLUMNS (8 * WORDS)
#define MAX_TOKENS 8
#define BROADCASTS (QUADS == SUB_GROUP)

// Local memory holds [token][piece][slice], with a pitch that lets neither readers nor writers meet in a bank. The
// slices' sums then take its place, for as many tokens at a time as it has room for.
#define PITCH (SLICES + 1)
#define SHARED_TOKENS(tokens) (BROADCASTS ? 1 : tokens)
#define SHARED_VECTORS(tokens) (SHARED_TOKENS(tokens) * QUADS * PITCH)

// A narrow N block has many slices, which sub-groups add up first.
#define REDUCES (SUB_GROUP && QUADS == 2)
#define SOURCES (THREADS / (REDUCES ? SUB_GROUP : QUADS))

// What a lane has in flight while it multiplies the last.
typedef struct {
  Run runs[WORDS / RUN_EIGHTS];
  Group group;
} Fragment;

// Past K it repeats the start of the row, where x is 0.
INLINE Fragment fetch_fragment(CODES codes, Matrix w, Origin origin, int column) {
  const uint within = column < w.columns ? column : 0;
  Fragment fragment;
  UNROLL for (int i = 0; i < WORDS / RUN_EIGHTS; ++i) fragment.runs[i] = load_run(codes, origin, within, i);
  fragment.group = load_group(w, origin, within);
  return fragment;
}

#if SUB_GROUP
INLINE float4 broadcast(float4 v, uint lane) {
  return (float4)(sub_group_broadcast(v.x, lane), sub_group_broadcast(v.y, lane), sub_group_broadcast(v.z, lane),
                  sub_group_broadcast(v.w, lane));
}

INLINE float4 reduce(float4 v) {
  return (float4)(sub_group_reduce_add(v.x), sub_group_reduce_add(v.y), sub_group_reduce_add(v.z),
                  sub_group_reduce_add(v.w));
}

INLINE uint lane_index() { return get_sub_group_id() * SUB_GROUP + get_sub_group_local_id(); }
#else
INLINE uint lane_index() { return get_local_id(0); }
#endif

// `own` is this lane's piece of each token, and `shared` its slice's first.
INLINE void multiply(int tokens, const Fragment* fragment, Dequantizer dequantizer, local const float* levels,
                     const float4* own, local const float4* shared, float4* sums) {
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    const Eight eight = eight_at(&fragment->runs[piece / 2 / RUN_EIGHTS], 4 * piece);
    float4 weights[4];
    UNROLL for (int i = 0; i < 4; ++i) weights[i] = dequantize_column(dequantizer, levels, eight, piece % 2 * 4 + i);
    UNROLL for (int token = 0; token < tokens; ++token) {
#if BROADCASTS
      const float4 x = broadcast(own[token], piece);
#else
      const float4 x = shared[(token * PIECES + piece) * PITCH];
#endif
      sums[token] = add_products(weights, x, sums[token]);
    }
  }
}

// Leaves one token's sums as [source][quad].
INLINE void share_sums(local float4* shared, float4 sums, uint lane) {
#if REDUCES
  const float4 even = reduce(lane % 2 == 0 ? sums : 0);
  const float4 odd = reduce(lane % 2 == 1 ? sums : 0);
  if (lane % SUB_GROUP < 2) shared[lane / SUB_GROUP * 2 + lane % 2] = lane % 2 == 0 ? even : odd;
#else
  shared[lane] = sums;
#endif
}

INLINE void gemv(int tokens, local float4* shared, local float* levels, KERNEL_ARGUMENTS) {
  // A routed product is a pass of one token for each pair.
  const bool routed = tokens == 1 && call.routing.experts != 0;
  const int expert = routed ? expert_of(ids, call, get_group_id(1)) : 0;
  if (call.tokens == 0 || expert < 0) return;
  w = matrix_of_expert(w, expert * call.routing.expert_bytes);
  call.bias.offset += expert * call.bias.row_stride;

  const uint lane = lane_index();
  const uint slice = lane / QUADS;
  const uint piece = lane % PIECES;
  const long first_token = get_group_id(1) * tokens;
  const Origin origin = origin_of(blob, w, get_group_id(0) * QUADS + lane % QUADS);
  const Activations activations =
      activations_of(x, blob, w, call, routed ? (int)first_token / call.routing.sharing : first_token, 1);

  int column = slice * SLICE_COLUMNS;
  Fragment next = fetch_fragment(codes, w, origin, column);
  uint4 next_x[MAX_TOKENS];
  float4 sums[MAX_TOKENS];
  UNROLL for (int token = 0; token < tokens; ++token) {
    next_x[token] = 0;
    sums[token] = 0;
  }
  fetch_x(activations, tokens, column + 4 * piece, next_x);
  share_levels(levels, table * (1 / SUM_UNIT));
  if (BROADCASTS) barrier(CLK_LOCAL_MEM_FENCE);

  for (int left = w.columns; left > 0; left -= SLICES * SLICE_COLUMNS) {
    const Fragment fragment = next;
    float4 own[MAX_TOKENS];
    receive_x(activations, tokens, column + 4 * piece, next_x);
    UNROLL for (int token = 0; token < tokens; ++token) {
      own[token] = as_float4(next_x[token]);
      if (!BROADCASTS) shared[(token * PIECES + piece) * PITCH + slice] = own[token];
    }
    const bool within_k = column < w.columns;
    column += SLICES * SLICE_COLUMNS;
    // Without the test, compilers merge these loads with the first, and move them to where they are needed.
    if (left > SLICES * SLICE_COLUMNS) next = fetch_fragment(codes, w, origin, column);
    fetch_x(activations, tokens, column + 4 * piece, next_x);
    if (!BROADCASTS) barrier(CLK_LOCAL_MEM_FENCE);
    // Some compilers need every lane of a work-group to reach a broadcast.
    if (BROADCASTS || within_k) {
      multiply(tokens, &fragment, dequantizer_of(w, origin, fragment.group), levels, own, shared + slice, sums);
    }
    if (!BROADCASTS) barrier(CLK_LOCAL_MEM_FENCE);
  }

  const int round_tokens = SHARED_TOKENS(tokens);
  UNROLL for (int first = 0; first < tokens; first += round_tokens) {
    UNROLL for (int i = 0; i < round_tokens; ++i) share_sums(shared + i * THREADS, sums[first + i], lane);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint at = lane; at < round_tokens * 4 * QUADS; at += THREADS) {
      const uint in_round = at / (4 * QUADS);
      const uint in_n_block = at % (4 * QUADS);
      local const float* terms = (local const float*)(shared + in_round * THREADS);
      float2 sum = 0;
      UNROLL for (int source = 0; source < SOURCES; ++source) sum +=
          ((local const float2*)terms)[source * 2 * QUADS + in_n_block / 2];
      const long token = first_token + first + in_round;
      const int output = get_group_id(0) * 4 * QUADS + in_n_block;
      if (token < call.tokens && output < w.rows)
        finish(y, c, bias, call, token, output, if_stamped(blob, w, in_n_block % 2 ? sum.y : sum.x), sum.y);
    }
    barrier(CLK_LOCAL_MEM_FENCE);  // PoCL needs the last one too, or all lanes take the first one's branch above
  }
}

#define GEMV(name, tokens)                                                         \
  WORK_GROUP kernel void name(KERNEL_ARGUMENTS) {                                  \
    local float4 shared[SHARED_VECTORS(tokens)];                                   \
    local float levels[16];                                                        \
    gemv(tokens, shared, levels, codes, blob, x, y, c, bias, ids, table, w, call); \
  }

GEMV(gemv1, 1)
GEMV(gemv2, 2)
GEMV(gemv4, 4)
GEMV(gemv8, 8)
