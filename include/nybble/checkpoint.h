/* Quantized models as they are published. */
#pragma once

#include <nybble/matrix.h>

typedef struct nybble_checkpoint nybble_checkpoint;

/* `path` is a model folder, a .safetensors file or a .gguf file. Maps the files and reads only their headers. */
NYBBLE_API nybble_status nybble_checkpoint_open(const char* path, nybble_checkpoint** checkpoint);

/* Matrices read from the checkpoint stay usable. */
NYBBLE_API void nybble_checkpoint_free(nybble_checkpoint* checkpoint);

typedef int32_t nybble_entry_kind;
enum {
  NYBBLE_ENTRY_LAYER = 1,      /* a 4-bit layer that nybble_checkpoint_layer reads */
  NYBBLE_ENTRY_DENSE = 2,      /* a tensor that is not quantized */
  NYBBLE_ENTRY_UNSUPPORTED = 3 /* quantized in another way, or damaged */
};

/* A layer with all its tensors, or one tensor that belongs to no layer. Pointers live as long as the checkpoint. */
typedef struct nybble_entry {
  size_t struct_size;
  nybble_entry_kind kind;
  const char* name;     /* for a layer, its tensors' common stem */
  const char* format;   /* such as "Q4_0", "GPTQ", "AWQ" or "BF16" */
  const char* problem;  /* why an unsupported entry cannot be read; otherwise null */
  const int64_t* shape; /* slowest dimension first: a layer's is (n, k) */
  size_t rank;
  int64_t group_size; /* of a layer */
  uint64_t bytes;     /* in the files, without the bias; 0 if unknown */
  bool has_bias;
} nybble_entry;
#define NYBBLE_ENTRY_INIT \
  { sizeof(nybble_entry), 0, NULL, NULL, NULL, NULL, 0, 0, 0, false }

NYBBLE_API nybble_status nybble_checkpoint_entry_count(const nybble_checkpoint* checkpoint, size_t* count);
NYBBLE_API nybble_status nybble_checkpoint_entry(const nybble_checkpoint* checkpoint, size_t position,
                                                 nybble_entry* entry);

/* Here and below, `name` may have ".weight" added. */
NYBBLE_API nybble_status nybble_checkpoint_find(const nybble_checkpoint* checkpoint, const char* name,
                                                nybble_entry* entry);
NYBBLE_API nybble_status nybble_checkpoint_layer(const nybble_checkpoint* checkpoint, const char* name,
                                                 const nybble_threads* threads, nybble_matrix** matrix);

/* Writes the bias of a layer that has one to a [1, n] host view. Matmul adds only the bias that it is passed. */
NYBBLE_API nybble_status nybble_checkpoint_bias(const nybble_checkpoint* checkpoint, const char* name,
                                                const nybble_view* bias);
