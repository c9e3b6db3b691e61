#include "ggml_peer.hpp"

#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <cstring>

#include "harness/random.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::benchmarks {
namespace {

ggml_backend_buffer_type_t repack_buffer_type(ggml_backend_dev_t cpu) {
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list != nullptr ? list(cpu) : nullptr; type != nullptr && *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  throw std::runtime_error("this ggml has no repack buffer; build it with GGML_CPU_REPACK=ON");
}

// By the names of nybble's kernels.
std::string ggml_instruction_set() {
  if (ggml_cpu_has_avx512_vnni() != 0) return "avx512";
  if (ggml_cpu_has_avx2() != 0) return ggml_cpu_has_avx_vnni() != 0 ? "avxvnni" : "avx2";
  if (ggml_cpu_has_neon() != 0) return ggml_cpu_has_dotprod() != 0 ? "neondot" : "neon";
  return "portable";
}

}  // namespace

ggml_context_ptr make_context(size_t tensors) {
  return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

std::vector<std::byte> quantize_weights(ggml_type type, int64_t n, int64_t k) {
  const harness::HostArray rows = harness::gaussian(DType::f32, repeated_rows, k, 1, {.deviation = 0.02F});
  const size_t repeated_bytes = repeated_rows * ggml_row_size(type, k);
  std::vector<std::byte> bytes(n * ggml_row_size(type, k));
  ggml_quantize_chunk(type, static_cast<const float*>(rows.view().data), bytes.data(), 0, repeated_rows, k, nullptr);
  for (size_t at = repeated_bytes; at < bytes.size(); at += repeated_bytes) {
    std::memcpy(&bytes[at], bytes.data(), std::min(repeated_bytes, bytes.size() - at));
  }
  return bytes;
}

QuantizedMatrix read_as_gguf(ggml_type type, int64_t n, int64_t k, std::vector<std::byte>& bytes) {
  const ggml_context_ptr context = make_context(1);
  ggml_tensor* tensor = ggml_set_name(ggml_new_tensor_2d(context.get(), type, k, n), "layer.weight");
  tensor->data = bytes.data();
  const gguf_context_ptr file(gguf_init_empty());
  gguf_add_tensor(file.get(), tensor);
  const test::TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "layer.gguf";
  if (!gguf_write_to_file(file.get(), path.c_str(), false)) throw std::runtime_error("cannot write " + path.string());
  return Checkpoint(path).layer("layer");
}

ggml_backend_buffer_ptr allocate_repacked(ggml_context* weights, ggml_backend_t cpu) {
  ggml_backend_buffer_ptr buffer(
      ggml_backend_alloc_ctx_tensors_from_buft(weights, repack_buffer_type(ggml_backend_get_device(cpu))));
  if (ggml_get_first_tensor(weights)->extra == nullptr) {
    throw std::runtime_error("this ggml does not repack that type; build it for this machine, with GGML_NATIVE=ON");
  }
  return buffer;
}

std::vector<double> least_times(const std::vector<std::function<void()>>& calls) {
  using Clock = std::chrono::steady_clock;
  constexpr int min_rounds = 4;
  std::vector<double> least(calls.size(), HUGE_VAL);
  const auto end = Clock::now() + std::chrono::milliseconds(400);
  for (int round = 0; round < min_rounds || Clock::now() < end; ++round) {
    for (size_t i = 0; i < calls.size(); ++i) {
      const auto start = Clock::now();
      calls[i]();
      least[i] = std::min(least[i], std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    }
  }
  return least;
}

void print_contestants(const std::string& type, const std::string& kernel) {
  fmt::print("{}\n{}: nybble's {} kernel, and ggml {} built for {}, with its repack buffer if that takes the type\n",
             Device("cpu").info().description, type, kernel, ggml_version(), ggml_instruction_set());
  if (ggml_instruction_set() != kernel) {
    fmt::print(
        "These differ, so the comparison is not fair: build ggml with GGML_NATIVE=ON, or give beside_ggml --kernel.\n");
  }
}

bool can_repack(ggml_type type, int64_t n, int64_t k, ggml_backend_t cpu) {
  const ggml_context_ptr context = make_context(1);
  const ggml_tensor* tensor = ggml_new_tensor_2d(context.get(), type, k, n);
  const ggml_backend_buffer_ptr buffer(
      ggml_backend_alloc_ctx_tensors_from_buft(context.get(), repack_buffer_type(ggml_backend_get_device(cpu))));
  return tensor->extra != nullptr;
}

}  // namespace nybble::benchmarks
