/* A quantized matrix in one device's private layout: a small descriptor, and one blob that holds no pointers. */
#pragma once

#include <nybble/device.h>
#include <nybble/matrix.h>

typedef struct nybble_packed nybble_packed;

/* What the start of a blob must be a multiple of. */
#define NYBBLE_BLOB_ALIGNMENT 16

typedef int32_t nybble_gate_rows;
enum {
  NYBBLE_GATE_HALVES = 1,      /* all the gate's rows and then all of up's, as joining the two gives */
  NYBBLE_GATE_INTERLEAVED = 2, /* a row of the gate, and then its row of up, as in gpt-oss */
  NYBBLE_GATE_UNGATED = 3      /* only up's rows, which go through the activation themselves, as in Nemotron-H */
};

typedef int32_t nybble_gate_activation;
enum {
  NYBBLE_GATE_SILU = 1,
  NYBBLE_GATE_GELU = 2,
  NYBBLE_GATE_GELU_TANH = 3,
  /* gpt-oss's: g * sigmoid(sharpness * g) * (u + 1), with g at most `limit` and u within +-limit. Never ungated. */
  NYBBLE_GATE_CLAMPED_SWIGLU = 4,
  NYBBLE_GATE_SQUARED_RELU = 5 /* max(g, 0)^2 */
};

/* A product with a gate has n / 2 outputs, activation(g) * u, from the fp32 sums after the bias. An ungated one has
 * all n, each the activation of its sum. Alpha comes before either in nybble_matmul, and after in a routed product. */
typedef struct nybble_gate {
  size_t struct_size;
  nybble_gate_rows rows;
  nybble_gate_activation activation;
  float limit; /* these two keep their defaults with any other activation */
  float sharpness;
} nybble_gate;
#define NYBBLE_GATE_INIT \
  { sizeof(nybble_gate), NYBBLE_GATE_HALVES, NYBBLE_GATE_SILU, 7.0f, 1.702f }

typedef struct nybble_pack_options {
  size_t struct_size;
  void* blob;         /* the caller's device memory, which must outlive the matrix; null: the library allocates */
  size_t blob_bytes;  /* how much room there is from the blob's start */
  size_t blob_offset; /* bytes from `blob` to that start */
  void* stream;       /* the blob is written after the work already on it */
  const nybble_threads* threads;
  const nybble_gate* gate; /* null: none */
} nybble_pack_options;
#define NYBBLE_PACK_OPTIONS_INIT \
  { sizeof(nybble_pack_options), NULL, 0, 0, NULL, NULL, NULL }

/* Lossless, and complete when it returns: the result is ready for any stream. */
NYBBLE_API nybble_status nybble_pack(const nybble_matrix* matrix, const nybble_device* device,
                                     const nybble_pack_options* options, nybble_packed** packed);

/* From 1 to 1024 matrices of one shape, kind, table and size of group, as a stack for nybble_routed_matmul. Each may
 * have its own group index. Other differences are widened away, as by nybble_matrix_join. A plain packed matrix counts
 * as a stack of one. */
NYBBLE_API nybble_status nybble_pack_experts(const nybble_matrix* const* experts, size_t count,
                                             const nybble_device* device, const nybble_pack_options* options,
                                             nybble_packed** packed);

/* The size of the blob that each of those would make. */
NYBBLE_API nybble_status nybble_packed_bytes(const nybble_matrix* matrix, const nybble_device* device,
                                             const nybble_pack_options* options, size_t* bytes);
NYBBLE_API nybble_status nybble_packed_experts_bytes(const nybble_matrix* const* experts, size_t count,
                                                     const nybble_device* device, const nybble_pack_options* options,
                                                     size_t* bytes);

/* One matrix of a stack, which shares its blob and may outlive it. Matmul, unpacking and dequantizing take no larger
 * stack. */
NYBBLE_API nybble_status nybble_packed_expert(const nybble_packed* stack, int64_t expert, nybble_packed** packed);

/* Freeing GPU memory waits for the device, and is not allowed while a graph is being captured. */
NYBBLE_API void nybble_packed_free(nybble_packed* packed);

typedef struct nybble_packed_info {
  size_t struct_size;
  int64_t n;
  int64_t k;
  const nybble_device* device; /* borrowed */
  void* blob;                  /* if the library allocated it, only to be read */
  size_t blob_bytes;
  size_t blob_offset;
  const void* descriptor; /* opaque host bytes, valid while the matrix lives */
  size_t descriptor_bytes;
  int64_t outputs; /* n, or half of it with a gate's rows */
  int64_t experts;
  bool has_group_index; /* so x is gathered, which scratch makes faster */
  int32_t padding;
  bool has_activation; /* it was packed with a nybble_gate, even an ungated one, so its product is not linear */
} nybble_packed_info;
#define NYBBLE_PACKED_INFO_INIT \
  { sizeof(nybble_packed_info), 0, 0, NULL, NULL, 0, 0, NULL, 0, 0, 0, false, 0, false }

NYBBLE_API nybble_status nybble_packed_describe(const nybble_packed* packed, nybble_packed_info* info);

/* A matrix over a copy of a blob, on any device of the same backend. `blob_bytes` is exactly the size of the original.
 * The blob stays the caller's and is not read here. Each later use finds out if it holds another shape or format than
 * the descriptor's: the CPU then refuses, a CUDA kernel traps, and an OpenCL kernel gives NaN.
 *
 * Layouts change between builds of the library, so neither blob nor descriptor is a format to store. */
NYBBLE_API nybble_status nybble_attach(const nybble_device* device, const void* descriptor, size_t descriptor_bytes,
                                       void* blob, size_t blob_bytes, size_t blob_offset, nybble_packed** packed);

/* The matrix that was packed, array for array. Reads the blob after the work already on `stream`, and waits. */
NYBBLE_API nybble_status nybble_unpack(const nybble_packed* packed, void* stream, const nybble_threads* threads,
                                       nybble_matrix** matrix);

/* As nybble_matrix_dequantize, into a view on the matrix's device. Asynchronous on a GPU. */
NYBBLE_API nybble_status nybble_packed_dequantize(const nybble_packed* packed, const nybble_view* weights, void* stream,
                                                  const nybble_threads* threads);
