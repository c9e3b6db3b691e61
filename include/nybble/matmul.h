/* y[m, n] = alpha * sum over k of x[m, k] * w[n, k]  +  beta * c[m, n]  +  bias[n] */
#pragma once

#include <nybble/packed.h>

/* What x may be turned into. The first three are the CPU's, whose whole numbers have a scale for each 16 or 32 inputs
 * of a row. FP8 is CUDA's, with a scale for each row. A device runs its default in place of one that it lacks. */
typedef int32_t nybble_activations;
enum {
  NYBBLE_ACTIVATIONS_INT16 = 0, /* adds an error of about 2e-5 */
  NYBBLE_ACTIVATIONS_INT8 = 1,  /* about 6e-3, and more with outliers; up to twice as fast */
  NYBBLE_ACTIVATIONS_F32 = 2,   /* none; up to twice as slow */
  NYBBLE_ACTIVATIONS_FP8 = 3    /* about 4e-2, where there are rows enough to gain from it; needs scratch */
};

typedef struct nybble_matmul_options {
  size_t struct_size;
  float alpha;
  float beta;              /* 0: c is not read */
  const nybble_view* c;    /* [m, n]; may be y itself */
  const nybble_view* bias; /* [1, n] */
  void* stream;            /* a cudaStream_t or a cl_command_queue; the CPU ignores it */
  void* scratch;           /* device memory that needs no zeroing, and serves one call at a time */
  size_t scratch_bytes;
  size_t scratch_offset;
  /* A row's bits never depend on the other rows, nor on m up to 8. This extends that to every m. */
  bool batch_invariant;
  /* Lets the kernel start while its predecessor on the stream still runs. */
  bool overlap_launches;
  const nybble_threads* threads;
  nybble_activations activations;
  int32_t padding; /* not read */
  /* Declares that no work that may still be running has written the blob, so a kernel that starts early may also read
   * its weights early. This is taken as given for a blob that the library allocated. */
  bool blob_unchanged;
  const nybble_view* x_scales; /* f32 [m, 1], or [1, 1] for all rows: what the numbers of an E4M3 x are multiplied by */
} nybble_matmul_options;
#define NYBBLE_MATMUL_OPTIONS_INIT                                                              \
  {                                                                                             \
    sizeof(nybble_matmul_options), 1.0f, 0.0f, NULL, NULL, NULL, NULL, 0, 0, false, true, NULL, \
        NYBBLE_ACTIVATIONS_INT16, 0, false, NULL                                                \
  }

/* x is [m, k] and y is [m, n], or [m, n / 2] for a matrix with a gate's rows. One with an activation takes no c.
 * They, c and bias lie on w's device, each in f16, bf16 or f32. Nothing may overlap y but a c that is y. On a GPU the
 * call is asynchronous, and neither allocates nor synchronizes.
 *
 * On CUDA, x may also be E4M3. That takes x_scales, NYBBLE_ACTIVATIONS_FP8, and all of nybble_scratch_bytes. */
NYBBLE_API nybble_status nybble_matmul(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                                       const nybble_matmul_options* options);

/* The most scratch that a call with these options, any views and up to `max_m` rows can make use of. Less, or none,
 * may be slower. */
NYBBLE_API nybble_status nybble_scratch_bytes(const nybble_packed* w, int64_t max_m,
                                              const nybble_matmul_options* options, size_t* bytes);

/* The scratch that this very call would make use of, whatever scratch its options have. Usually it is 0. */
NYBBLE_API nybble_status nybble_call_scratch_bytes(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                                                   const nybble_matmul_options* options, size_t* bytes);

/* The same operation on host views, computed in float64 from the exactly dequantized weights. Any view may be f64,
 * and x also E4M3. */
NYBBLE_API nybble_status nybble_reference_matmul(const nybble_view* x, const nybble_matrix* w, const nybble_view* y,
                                                 const nybble_matmul_options* options);
