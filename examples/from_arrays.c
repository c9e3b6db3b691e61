/* Makes a 4-bit matrix from plain arrays, and multiplies by it on the best device.
 *
 *   cc from_arrays.c $(pkg-config --cflags --libs nybble)
 */
#include <nybble/nybble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 2, K = 64, GROUP_SIZE = 32 };

static void check(nybble_status status) {
  if (status == NYBBLE_OK) return;
  fprintf(stderr, "%s\n", nybble_last_error());
  exit(EXIT_FAILURE);
}

/* One row of f32 in the device's memory. */
static nybble_view allocate_row(const nybble_device* device, int64_t columns) {
  nybble_view view = NYBBLE_VIEW_INIT;
  view.dtype = NYBBLE_F32;
  view.rows = 1;
  view.columns = columns;
  check(nybble_memory_allocate(device, columns * sizeof(float), &view.data));
  return view;
}

int main(void) {
  /* A weight is scale * (code - 8), and a byte holds two codes. */
  uint8_t codes[N][K / 2];
  memset(codes[0], 0x99, K / 2);
  memset(codes[1], 0x66, K / 2);
  const float scales[N][K / GROUP_SIZE] = {{0.5F, 0.25F}, {1, 2}};

  nybble_arrays arrays = NYBBLE_ARRAYS_INIT;
  arrays.n = N;
  arrays.k = K;
  arrays.group_size = GROUP_SIZE;
  arrays.scale_type = NYBBLE_F32;
  arrays.codes = (const uint8_t*)codes;
  arrays.scales = scales;

  nybble_matrix* matrix = NULL;
  nybble_device* device = NULL;
  nybble_packed* w = NULL;
  check(nybble_matrix_create(&arrays, &matrix));
  check(nybble_device_open("auto", &device));
  check(nybble_pack(matrix, device, NULL, &w));
  nybble_matrix_free(matrix);

  float inputs[K];
  float outputs[N];
  for (int i = 0; i < K; ++i) inputs[i] = 1;
  const nybble_view x = allocate_row(device, K);
  const nybble_view y = allocate_row(device, N);
  check(nybble_memory_write(device, x.data, inputs, sizeof inputs, 0, NULL));
  check(nybble_matmul(&x, w, &y, NULL));
  check(nybble_memory_read(device, y.data, outputs, sizeof outputs, 0, NULL));

  nybble_memory_free(device, x.data);
  nybble_memory_free(device, y.data);
  nybble_packed_free(w);
  nybble_device_free(device);

  /* 32 * (0.5 + 0.25) * (9 - 8), and 32 * (1 + 2) * (6 - 8). */
  printf("y = %g, %g\n", outputs[0], outputs[1]);
  return outputs[0] == 24 && outputs[1] == -192 ? EXIT_SUCCESS : EXIT_FAILURE;
}
