/* y[m, k] = x[m, k] / sqrt(mean over k of x[m, k]^2 + epsilon) * (weight_offset + weight[k])
 *
 * This is the RMSNorm that stands between a model's products. An ordinary kernel there keeps the next product from
 * starting early; this one does not. */
#pragma once

#include <nybble/device.h>

typedef struct nybble_norm_options {
  size_t struct_size;
  float epsilon;
  float weight_offset;         /* 1 for Gemma */
  const nybble_view* residual; /* [m, k]: it is first added to x, and that sum takes x's place */
  const nybble_view* sum;      /* [m, k]: where the sum is stored; null: in the residual */
  void* stream;
  bool overlap_launches; /* as for nybble_matmul */
} nybble_norm_options;
#define NYBBLE_NORM_OPTIONS_INIT \
  { sizeof(nybble_norm_options), 1e-6f, 0.0f, NULL, NULL, NULL, true }

/* For CUDA devices only. x and y are [m, k] and the weight is [1, k], each in f16, bf16 or f32. The arithmetic is f32.
 * y may be x itself, and the sum the residual. Nothing else may overlap those two. The call is asynchronous. */
NYBBLE_API nybble_status nybble_rms_norm(const nybble_device* device, const nybble_view* x, const nybble_view* weight,
                                         const nybble_view* y, const nybble_norm_options* options);
