/* Mixture-of-experts layers. Each token goes to a few experts of a stack, as ids on the device say. */
#pragma once

#include <nybble/matmul.h>

typedef int32_t nybble_id_type;
enum { NYBBLE_IDS_INT32 = 0, NYBBLE_IDS_INT64 = 1 };

/* A token and one of its choices are a pair. Both arrays are dense [tokens, choices], on the experts' device. */
typedef struct nybble_routing {
  size_t struct_size;
  int64_t tokens;
  int64_t choices;     /* from 1 to 1024 */
  const void* ids;     /* of `id_type`; one outside the stack contributes nothing */
  const void* weights; /* f32. With them y has a row for each token, its pairs' sum; without, one for each pair */
  size_t ids_offset;   /* in bytes */
  size_t weights_offset;
  nybble_id_type id_type;
  /* Llama 4's: a pair's weight multiplies its row of x, in fp32, and not its result. That row is rounded to x's type,
   * and a token's results are simply added. It needs weights. */
  bool weights_on_input;
} nybble_routing;
#define NYBBLE_ROUTING_INIT \
  { sizeof(nybble_routing), 0, 1, NULL, NULL, 0, 0, NYBBLE_IDS_INT32, false }

/* A pair's result is its row of x times its expert, plus that expert's row of the options' bias, [experts, n]. It is
 * rounded to y's type. Then y = alpha * (the results, or their weighted sum in the order of the choices) + beta * c.
 *
 * x has a row for each token, or for each pair. The options must have scratch. */
NYBBLE_API nybble_status nybble_routed_matmul(const nybble_view* x, const nybble_packed* w,
                                              const nybble_routing* routing, const nybble_view* y,
                                              const nybble_matmul_options* options);

typedef struct nybble_expert_layer {
  size_t struct_size;
  const nybble_packed* gate_up; /* packed with a nybble_gate; if that is ungated, up alone */
  const nybble_packed* down;
  const nybble_view* gate_up_bias; /* [experts, n], or null */
  const nybble_view* down_bias;
} nybble_expert_layer;
#define NYBBLE_EXPERT_LAYER_INIT \
  { sizeof(nybble_expert_layer), NULL, NULL, NULL, NULL }

/* Two routed products, sorted once. The first has x's type, and feeds the second. The options take no bias. */
NYBBLE_API nybble_status nybble_expert_block(const nybble_view* x, const nybble_expert_layer* layer,
                                             const nybble_routing* routing, const nybble_view* y,
                                             const nybble_matmul_options* options);

/* The scratch for each of those calls with these options, any types and up to `max_tokens`. */
NYBBLE_API nybble_status nybble_routed_scratch_bytes(const nybble_packed* w, int64_t max_tokens, int64_t choices,
                                                     const nybble_matmul_options* options, size_t* bytes);
NYBBLE_API nybble_status nybble_expert_block_scratch_bytes(const nybble_expert_layer* layer, int64_t max_tokens,
                                                           int64_t choices, const nybble_matmul_options* options,
                                                           size_t* bytes);
