/* Errors, element types, views and threads.
 *
 * Conventions of the whole C API:
 * - A function that can fail returns a status and, when it refuses its arguments, has written nothing.
 * - A struct starts with its own size, so that it can grow. Start from its NYBBLE_*_INIT, also when the library fills
 *   it in. A null pointer to options or threads means the defaults.
 * - Every object is immutable once made, and may be used from any number of threads. Freeing null does nothing.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define NYBBLE_API extern "C" __attribute__((visibility("default")))
#else
#define NYBBLE_API extern
#endif

/* The version of these headers. */
#define NYBBLE_VERSION_MAJOR 0
#define NYBBLE_VERSION_MINOR 2
#define NYBBLE_VERSION_PATCH 0

/* The library's version, as "major.minor.patch". */
NYBBLE_API const char* nybble_version(void);

typedef int32_t nybble_status;
enum {
  NYBBLE_OK = 0,
  NYBBLE_INVALID_ARGUMENT = 1,
  NYBBLE_UNSUPPORTED = 2, /* well-formed, but not something that nybble runs */
  NYBBLE_BAD_FILE = 3,    /* unreadable, damaged or contradictory */
  NYBBLE_NOT_FOUND = 4,   /* no such file or layer */
  NYBBLE_NO_DEVICE = 5,
  NYBBLE_OUT_OF_MEMORY = 6,
  NYBBLE_DEVICE_ERROR = 7, /* the driver reported a failure */
  NYBBLE_INTERNAL_ERROR = 8
};

/* What this thread's last failed call found wrong. Valid until its next failure. */
NYBBLE_API const char* nybble_last_error(void);

typedef int32_t nybble_dtype;
enum {
  NYBBLE_F32 = 1,
  NYBBLE_F16 = 2,
  NYBBLE_BF16 = 3,
  NYBBLE_F64 = 4, /* only where a function says so */
  NYBBLE_E4M3 = 5 /* likewise: FP8, which ends at 448 and has NaN but no infinity */
};

/* As a row stride: each row follows the last with no gap. */
#define NYBBLE_CONTIGUOUS INT64_MIN

/* A matrix in someone else's memory. The elements of a row are adjacent, and aligned to their own size. */
typedef struct nybble_view {
  size_t struct_size;
  void* data; /* a host or device pointer, or a cl_mem */
  nybble_dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride; /* in elements; may be negative, and in an input may be 0 */
  size_t offset;      /* bytes from `data` to the first element */
} nybble_view;
#define NYBBLE_VIEW_INIT \
  { sizeof(nybble_view), NULL, NYBBLE_F32, 0, 0, NYBBLE_CONTIGUOUS, 0 }

/* Copies one host view to another of the same shape, rounding to nearest even. Either may be f64 or E4M3. A finite
 * number past the end of E4M3 becomes 448, and infinity becomes NaN. */
NYBBLE_API nybble_status nybble_convert(const nybble_view* from, const nybble_view* to);

typedef void (*nybble_task)(void* argument, int64_t index);

/* Calls task(argument, i) once for each i below `tasks`, in any order and on any threads, and returns when all are
 * done. Tasks never wait for each other. */
typedef void (*nybble_parallel_for)(void* context, int64_t tasks, nybble_task task, void* argument);

/* Where work on the host runs. Results never depend on it. */
typedef struct nybble_threads {
  size_t struct_size;
  int64_t count;                    /* the most threads to use; 0: OpenMP's default, within the CPU quota */
  nybble_parallel_for parallel_for; /* null: OpenMP */
  void* context;                    /* handed to `parallel_for` */
} nybble_threads;
#define NYBBLE_THREADS_INIT \
  { sizeof(nybble_threads), 0, NULL, NULL }
