/* For tests and benchmarks. These functions, and the names and plans they deal in, may change in any release. */
#pragma once

#include <nybble/matmul.h>

/* The kernels that the device can run, its usual one first. `name` becomes null past the last. */
NYBBLE_API nybble_status nybble_unstable_kernel_name(const nybble_device* device, size_t position, const char** name);

/* What plans know of a CUDA device, as "kernel fact=value ..."; empty for others. Valid until this thread asks again.
 */
NYBBLE_API nybble_status nybble_unstable_device_facts(const nybble_device* device, const char** facts);

/* A second matrix over w's blob, whose matmuls follow `plan`: a kernel's name, and then any of the settings that
 * nybble_unstable_plan shows for it. A call that the plan cannot serve fails. */
NYBBLE_API nybble_status nybble_unstable_force(const nybble_packed* w, const char* plan, nybble_packed** forced);

/* How nybble_matmul would run this call, as "kernel setting=value ...". Valid until this thread asks again. */
NYBBLE_API nybble_status nybble_unstable_plan(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                                              const nybble_matmul_options* options, const char** plan);

/* The same for a routed product whose x and y have `dtype`. */
NYBBLE_API nybble_status nybble_unstable_routed_plan(const nybble_packed* w, int64_t tokens, int64_t choices,
                                                     nybble_dtype dtype, const nybble_matmul_options* options,
                                                     const char** plan);
