/* Devices, and just enough memory management to use one without its own toolkit. */
#pragma once

#include <nybble/types.h>

typedef struct nybble_device nybble_device;

typedef int32_t nybble_backend;
enum { NYBBLE_BACKEND_CPU = 1, NYBBLE_BACKEND_CUDA = 2, NYBBLE_BACKEND_OPENCL = 3 };

/* The strings of a listed device live as long as the process; those of an open one, as long as it does. */
typedef struct nybble_device_info {
  size_t struct_size;
  nybble_backend backend;
  int32_t index;           /* among its backend's devices */
  const char* name;        /* as nybble_device_open takes it: "cpu", "cuda:0", "opencl:1" */
  const char* description; /* the hardware */
  const char* problem;     /* why it cannot be used; null if it can */
} nybble_device_info;
#define NYBBLE_DEVICE_INFO_INIT \
  { sizeof(nybble_device_info), 0, 0, NULL, NULL, NULL }

/* Every device, best first. A backend that has none is listed once, with the reason. */
NYBBLE_API nybble_status nybble_device_count(size_t* count);
NYBBLE_API nybble_status nybble_device_entry(size_t position, nybble_device_info* info);

/* `name` is "auto" (the best usable device), "cpu", "cuda:i" or "opencl:i". Without an index it is 0. */
NYBBLE_API nybble_status nybble_device_open(const char* name, nybble_device** device);

/* The device of the caller's in-order cl_command_queue, in that queue's context. Both are retained. */
NYBBLE_API nybble_status nybble_device_from_opencl(void* queue, nybble_device** device);

/* Matrices packed for the device stay usable. */
NYBBLE_API void nybble_device_free(nybble_device* device);
NYBBLE_API nybble_status nybble_device_describe(const nybble_device* device, nybble_device_info* info);

/* A stream is a cudaStream_t or an in-order cl_command_queue; the CPU ignores it. This gives, on loan, what a null one
 * stands for: on OpenCL the device's queue, and elsewhere null. */
NYBBLE_API nybble_status nybble_device_default_stream(const nybble_device* device, void** stream);

/* Memory is a pointer, or on OpenCL a cl_mem. This is aligned well enough for any use here. */
NYBBLE_API nybble_status nybble_memory_allocate(const nybble_device* device, size_t bytes, void** memory);
NYBBLE_API void nybble_memory_free(const nybble_device* device, void* memory);

/* Copies between the host and device memory at a byte offset, after the work already on `stream`, and waits. */
NYBBLE_API nybble_status nybble_memory_write(const nybble_device* device, void* memory, const void* from, size_t bytes,
                                             size_t offset, void* stream);
NYBBLE_API nybble_status nybble_memory_read(const nybble_device* device, const void* memory, void* to, size_t bytes,
                                            size_t offset, void* stream);
