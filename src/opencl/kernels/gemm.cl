// The kernel for many tokens, where the time is that of the multiplications.
//
// A work-group takes an N block of 128 outputs and THREADS / 2 tokens. For each step of 16 columns it dequantizes the
// weights once into local memory, beside x. Each lane then sums two quads times eight tokens.
#define BLOCK_QUADS 32
#define STEP_COLUMNS 16
#define LANE_TOKENS 8
#define TOKEN_LANES (THREADS / 16)
#define TOKENS (TOKEN_LANES * LANE_TOKENS)

// A lane dequantizes this many columns of one quad, which lie in this many runs.
#define LANE_COLUMNS (STEP_COLUMNS * BLOCK_QUADS / THREADS)
#define LANE_RUNS (LANE_COLUMNS > 8 * RUN_EIGHTS ? 2 : 1)

// A token's four pieces of x, and one more so that neighbouring tokens lie in other banks.
#define X_PITCH 5

WORK_GROUP kernel void gemm(KERNEL_ARGUMENTS) {
  local float4 shared_weights[STEP_COLUMNS * BLOCK_QUADS];
  local float4 shared_x[TOKENS * X_PITCH];
  local float levels[16];
  if (call.tokens == 0) return;

  const uint lane = get_local_id(0);
  const long first_token = get_group_id(1) * TOKENS;
  const Activations activations = activations_of(x, blob, w, call, first_token + lane / 4, TOKENS / 2);
  const Origin origin = origin_of(blob, w, get_group_id(0) * BLOCK_QUADS + lane % BLOCK_QUADS);
  const int own_column = lane / BLOCK_QUADS * LANE_COLUMNS;
  const int x_column = lane % 4 * 4;
  share_levels(levels, table * (1 / SUM_UNIT));

  Run runs[LANE_RUNS];
  Group group;
  uint4 x_bits[2] = {0};
  float4 sums[LANE_TOKENS][2];
  UNROLL for (int i = 0; i < LANE_TOKENS; ++i) sums[i][0] = sums[i][1] = 0;

  // Each iteration fetches one step while it multiplies the one before.
  for (int column = 0; column < w.columns + STEP_COLUMNS; column += STEP_COLUMNS) {
    if (column < w.columns) {
      UNROLL for (int i = 0; i < LANE_RUNS; ++i) runs[i] = load_run(codes, origin, column + own_column, i);
      group = load_group(w, origin, column);
      fetch_x(activations, 2, column + x_column, x_bits);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (column > 0) {
      UNROLL for (int piece = 0; piece < 4; ++piece) {
        float4 weights[2][4];
        UNROLL for (int i = 0; i < 8; ++i) weights[i % 2][i / 2] = shared_weights[(piece * 8 + i) * 16 + lane % 16];
        UNROLL for (int token = 0; token < LANE_TOKENS; ++token) {
          const float4 four = shared_x[(token * TOKEN_LANES + lane / 16) * X_PITCH + piece];
          UNROLL for (int i = 0; i < 2; ++i) sums[token][i] = add_products(weights[i], four, sums[token][i]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (column < w.columns) {
      const Dequantizer dequantizer = dequantizer_of(w, origin, group);
      UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
        const Eight eight = eight_at(&runs[i / 8 % LANE_RUNS], column + own_column + i / 8 * 8);
        shared_weights[(own_column + i) * BLOCK_QUADS + lane % BLOCK_QUADS] =
            dequantize_column(dequantizer, levels, eight, (own_column + i) % 8);
      }
      receive_x(activations, 2, column + x_column, x_bits);
      UNROLL for (int i = 0; i < 2; ++i) {
        shared_x[(lane / 4 + i * TOKENS / 2) * X_PITCH + lane % 4] = as_float4(x_bits[i]);
      }
    }
  }

  // Through local memory, so that neighbouring lanes write neighbouring outputs, with one copy of the epilogue.
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < LANE_TOKENS; ++i) {
    shared_weights[lane / 16 * BLOCK_QUADS + lane % 16] = sums[i][0];
    shared_weights[lane / 16 * BLOCK_QUADS + lane % 16 + 16] = sums[i][1];
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
    for (uint at = lane; at < TOKEN_LANES * 4 * BLOCK_QUADS; at += THREADS) {
      const long token = first_token + i * TOKEN_LANES + at / (4 * BLOCK_QUADS);
      const int output = get_group_id(0) * 4 * BLOCK_QUADS + at % (4 * BLOCK_QUADS);
      if (token < call.tokens && output < w.rows) {
        local const float* finished = (local const float*)shared_weights;
        finish(y, c, bias, call, token, output, if_stamped(blob, w, finished[at]), finished[at | 1]);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
