// What the benchmarks beside ggml share.
#pragma once

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <nybble/nybble.hpp>

#include <functional>
#include <string>
#include <vector>

namespace nybble::benchmarks {

inline constexpr size_t rotated_bytes = 540'000'000;
inline constexpr int64_t repeated_rows = 256;

// With room for a graph, and none for data.
ggml_context_ptr make_context(size_t tensors);

// By ggml's own quantizer, which is slow, so one block of rows is repeated.
std::vector<std::byte> quantize_weights(ggml_type type, int64_t n, int64_t k);
QuantizedMatrix read_as_gguf(ggml_type type, int64_t n, int64_t k, std::vector<std::byte>& bytes);

// In the buffer whose layout suits ggml's fastest kernels.
ggml_backend_buffer_ptr allocate_repacked(ggml_context* weights, ggml_backend_t cpu);

// The least time of each, in milliseconds. They take turns, so that all meet the same disturbances.
std::vector<double> least_times(const std::vector<std::function<void()>>& calls);

// With a warning if ggml was built for another instruction set than the kernel's.
void print_contestants(const std::string& type, const std::string& kernel);

bool can_repack(ggml_type type, int64_t n, int64_t k, ggml_backend_t cpu);

}  // namespace nybble::benchmarks
