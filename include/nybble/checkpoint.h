/* Quantized models as they are published. */
#pragma once

#include <nybble/matrix.h>

typedef struct nybble_checkpoint nybble_checkpoint;

/* `path` is a model folder, a .safetensors file or a .gguf file. Maps the files, and reads only their headers and
 * the few bytes in which some formats keep a layer's shape. */
NYBBLE_API nybble_status nybble_checkpoint_open(const char* path, nybble_checkpoint** checkpoint);

/* Matrices read from the checkpoint stay usable. */
NYBBLE_API void nybble_checkpoint_free(nybble_checkpoint* checkpoint);

/* What holds for the whole checkpoint. Pointers live as long as it does. */
typedef struct nybble_checkpoint_info {
  size_t struct_size;
  const char* writer;  /* such as "GPTQModel", "Quark" or "GGUF", or an unknown quant_method; null if none is named */
  const char* problem; /* why none of its quantized layers can be read, such as a rotation; otherwise null */
  const char* const* warnings; /* for the user to see: keys that nybble does not know, tensors that need applying */
  size_t warning_count;
} nybble_checkpoint_info;
#define NYBBLE_CHECKPOINT_INFO_INIT \
  { sizeof(nybble_checkpoint_info), NULL, NULL, NULL, 0 }

NYBBLE_API nybble_status nybble_checkpoint_describe(const nybble_checkpoint* checkpoint, nybble_checkpoint_info* info);

typedef int32_t nybble_entry_kind;
enum {
  NYBBLE_ENTRY_LAYER = 1,      /* a quantized layer, or a stack of experts */
  NYBBLE_ENTRY_DENSE = 2,      /* plain numbers, or a wider GGUF type such as Q6_K */
  NYBBLE_ENTRY_UNSUPPORTED = 3 /* quantized in another way, damaged, or more than a product */
};

/* A layer with all its tensors, or one tensor that belongs to no layer. Pointers live as long as the checkpoint. */
typedef struct nybble_entry {
  size_t struct_size;
  nybble_entry_kind kind;
  const char* name;     /* for a layer, its tensors' common stem */
  const char* format;   /* such as "Q4_0", "GPTQ", "AWQ" or "BF16" */
  const char* problem;  /* why an unsupported entry cannot be read; otherwise null */
  const int64_t* shape; /* slowest dimension first: a layer's is (n, k) or (experts, n, k) */
  size_t rank;
  int64_t group_size; /* of a layer */
  uint64_t bytes;     /* in the files, without the bias; 0 if unknown */
  bool has_bias;
  const void* data; /* of an intact tensor that belongs to no layer: its bytes as they are stored, not aligned */
} nybble_entry;
#define NYBBLE_ENTRY_INIT \
  { sizeof(nybble_entry), 0, NULL, NULL, NULL, NULL, 0, 0, 0, false, NULL }

NYBBLE_API nybble_status nybble_checkpoint_entry_count(const nybble_checkpoint* checkpoint, size_t* count);
NYBBLE_API nybble_status nybble_checkpoint_entry(const nybble_checkpoint* checkpoint, size_t position,
                                                 nybble_entry* entry);

/* Here and below, `name` may have ".weight" added. */
NYBBLE_API nybble_status nybble_checkpoint_find(const nybble_checkpoint* checkpoint, const char* name,
                                                nybble_entry* entry);
NYBBLE_API nybble_status nybble_checkpoint_layer(const nybble_checkpoint* checkpoint, const char* name,
                                                 const nybble_threads* threads, nybble_matrix** matrix);

/* One matrix of a stack. A plain layer counts as a stack of one. */
NYBBLE_API nybble_status nybble_checkpoint_expert(const nybble_checkpoint* checkpoint, const char* name, int64_t expert,
                                                  const nybble_threads* threads, nybble_matrix** matrix);

/* Writes the bias of a layer that has one to a host view with a row for each expert. Matmul adds only the bias that it
 * is passed. */
NYBBLE_API nybble_status nybble_checkpoint_bias(const nybble_checkpoint* checkpoint, const char* name,
                                                const nybble_view* bias);

/* What is doubtful about a layer and how it is read all the same, for the user to see; null if nothing is. This may
 * read the layer's zero points. The text lives as long as the checkpoint. */
NYBBLE_API nybble_status nybble_checkpoint_warning(const nybble_checkpoint* checkpoint, const char* name,
                                                   const char** warning);

/* Writes a dense tensor that does not hold integers to a host view, which may be f64. Its columns are the tensor's last
 * dimension, and its rows all the others. It also takes a tensor that is unsupported only because it changes the
 * model's arithmetic, such as AWQ's act.scales, so that an engine can apply it. */
NYBBLE_API nybble_status nybble_checkpoint_read_tensor(const nybble_checkpoint* checkpoint, const char* name,
                                                       const nybble_view* values, const nybble_threads* threads);

/* For quantizing a dense matrix without calibration data: guesses each input's importance from the weights around it,
 * and writes that to a [1, k] host view. The mean is 1, and so is each value where the model gives no sign. */
NYBBLE_API nybble_status nybble_checkpoint_importance(const nybble_checkpoint* checkpoint, const char* name,
                                                      const nybble_view* importance, const nybble_threads* threads);
