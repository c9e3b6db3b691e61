/* Passes every struct of release 0.1.0 to the library. Each ends where readable memory does, so a library that reads or
 * writes a later field crashes. */
#include <nybble/checkpoint.h>
#include <nybble/experts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { N = 32, K = 32 };

#define EXPECT(condition) expect(condition, #condition)
#define CHECK(call) expect((call) == NYBBLE_OK, #call)
/* NOLINTBEGIN(bugprone-macro-parentheses): this declares a name */
#define AT_THE_EDGE(type, name, initial) \
  const type name##_initial = initial;   \
  type* name = copy_to_the_edge(&name##_initial, sizeof(type))
/* NOLINTEND(bugprone-macro-parentheses) */

static void expect(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "%s failed; the last error is '%s'\n", what, nybble_last_error());
  exit(EXIT_FAILURE);
}

static void* copy_to_the_edge(const void* from, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - bytes, from, bytes);
}

static nybble_view* view_of(float* values, int64_t rows, int64_t columns) {
  AT_THE_EDGE(nybble_view, view, NYBBLE_VIEW_INIT);
  view->data = values;
  view->rows = rows;
  view->columns = columns;
  return view;
}

static void read_a_checkpoint(void) {
  const char header[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[0,3],\"data_offsets\":[0,0]}}";
  const uint64_t length = strlen(header);
  char folder[] = "released-XXXXXX";
  char path[64];
  EXPECT(mkdtemp(folder) != NULL);
  snprintf(path, sizeof path, "%s/model.safetensors", folder);
  FILE* file = fopen(path, "wb");
  EXPECT(file != NULL && fwrite(&length, sizeof length, 1, file) == 1 && fputs(header, file) >= 0 && fclose(file) == 0);

  nybble_checkpoint* checkpoint = NULL;
  CHECK(nybble_checkpoint_open(path, &checkpoint));
  EXPECT(remove(path) == 0 && remove(folder) == 0);
  AT_THE_EDGE(nybble_entry, entry, NYBBLE_ENTRY_INIT);
  CHECK(nybble_checkpoint_entry(checkpoint, 0, entry));
  CHECK(nybble_checkpoint_find(checkpoint, "w", entry));
  EXPECT(entry->struct_size == sizeof *entry && entry->kind == NYBBLE_ENTRY_DENSE && entry->shape[1] == 3);
  nybble_checkpoint_free(checkpoint);
}

int main(void) {
  nybble_device* cpu = NULL;
  CHECK(nybble_device_open("cpu", &cpu));
  AT_THE_EDGE(nybble_device_info, device_info, NYBBLE_DEVICE_INFO_INIT);
  CHECK(nybble_device_describe(cpu, device_info));
  EXPECT(device_info->struct_size == sizeof *device_info && strcmp(device_info->name, "cpu") == 0);

  float ones[N * K];
  for (int i = 0; i < N * K; ++i) ones[i] = 1;
  AT_THE_EDGE(nybble_threads, threads, NYBBLE_THREADS_INIT);
  AT_THE_EDGE(nybble_quantize_options, quantizing, NYBBLE_QUANTIZE_OPTIONS_INIT);
  quantizing->threads = threads;
  nybble_matrix* matrix = NULL;
  nybble_matrix* narrow = NULL;
  CHECK(nybble_quantize(view_of(ones, N, K), quantizing, &matrix));
  AT_THE_EDGE(nybble_arrays, arrays, NYBBLE_ARRAYS_INIT);
  CHECK(nybble_matrix_arrays(matrix, arrays));
  arrays->k = K / 2;
  CHECK(nybble_matrix_create(arrays, &narrow));

  nybble_packed* gate_up = NULL;
  nybble_packed* down = NULL;
  AT_THE_EDGE(nybble_gate, gate, NYBBLE_GATE_INIT);
  AT_THE_EDGE(nybble_pack_options, packing, NYBBLE_PACK_OPTIONS_INIT);
  CHECK(nybble_pack(narrow, cpu, packing, &down));
  packing->gate = gate;
  CHECK(nybble_pack(matrix, cpu, packing, &gate_up));
  AT_THE_EDGE(nybble_packed_info, info, NYBBLE_PACKED_INFO_INIT);
  CHECK(nybble_packed_describe(gate_up, info));
  EXPECT(info->struct_size == sizeof *info && info->outputs == N / 2);

  float y[N];
  AT_THE_EDGE(nybble_matmul_options, options, NYBBLE_MATMUL_OPTIONS_INIT);
  options->alpha = 2;
  CHECK(nybble_matmul(view_of(ones, 1, K / 2), down, view_of(y, 1, N), options));
  EXPECT(y[N - 1] == K);

  /* SiLU leaves a sum of 32 as it is. */
  const int32_t id = 0;
  AT_THE_EDGE(nybble_routing, routing, NYBBLE_ROUTING_INIT);
  AT_THE_EDGE(nybble_expert_layer, layer, NYBBLE_EXPERT_LAYER_INIT);
  routing->tokens = 1;
  routing->ids = &id;
  layer->gate_up = gate_up;
  layer->down = down;
  CHECK(nybble_expert_block_scratch_bytes(layer, 1, 1, options, &options->scratch_bytes));
  CHECK(nybble_memory_allocate(cpu, options->scratch_bytes, &options->scratch));
  CHECK(nybble_expert_block(view_of(ones, 1, K), layer, routing, view_of(y, 1, N), options));
  EXPECT(y[N - 1] == K * K * K);

  nybble_memory_free(cpu, options->scratch);
  nybble_packed_free(down);
  nybble_packed_free(gate_up);
  nybble_matrix_free(narrow);
  nybble_matrix_free(matrix);
  nybble_device_free(cpu);
  read_a_checkpoint();
  return EXIT_SUCCESS;
}
