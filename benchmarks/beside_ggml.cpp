// The CPU kernels beside ggml's, on the same weights and f32 activations, with the weights coming from memory.
//
//   beside_ggml [--type q4_0|q4_K] [--threads 1,2] [--batch 1,2,...] [--shape NxK,...] [--kernel NAME]
#include <fmt/format.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <CLI/CLI.hpp>
#include <nybble/nybble.hpp>
#include <nybble/unstable.hpp>

#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>

#include "harness/accuracy.hpp"
#include "harness/plain_read.hpp"
#include "harness/random.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::benchmarks {
namespace {

using harness::HostArray;

constexpr size_t rotated_bytes = 540'000'000;
constexpr int64_t band_rows = 256;

struct Settings {
  std::string type = "q4_0";
  std::vector<int> threads{1, 2};
  std::vector<int64_t> batches{1, 2, 4, 8, 16, 64, 512};
  std::vector<std::string> shapes{"4096x4096", "14336x4096", "4096x14336"};
  std::string kernel;
};

ggml_context_ptr make_context(size_t tensors) {
  return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

// By ggml's own quantizer, which is slow, so one band of rows is repeated.
std::vector<std::byte> quantize_weights(ggml_type type, int64_t n, int64_t k) {
  const HostArray band = harness::gaussian(DType::f32, band_rows, k, 1, {.deviation = 0.02F});
  const size_t band_bytes = band_rows * ggml_row_size(type, k);
  std::vector<std::byte> bytes(n * ggml_row_size(type, k));
  ggml_quantize_chunk(type, static_cast<const float*>(band.view().data), bytes.data(), 0, band_rows, k, nullptr);
  for (size_t at = band_bytes; at < bytes.size(); at += band_bytes) std::memcpy(&bytes[at], bytes.data(), band_bytes);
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

ggml_backend_buffer_type_t repack_buffer_type(ggml_backend_dev_t cpu) {
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list != nullptr ? list(cpu) : nullptr; type != nullptr && *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  throw std::runtime_error("this ggml has no repack buffer; build it with GGML_CPU_REPACK=ON");
}

// Copies of one matrix in ggml's repack buffer, multiplied in turn.
class Ggml {
 public:
  Ggml(ggml_type type, int64_t n, int64_t k, std::span<const std::byte> bytes, size_t copies)
      : context_(make_context(copies)) {
    for (size_t i = 0; i < copies; ++i) copies_.push_back(ggml_new_tensor_2d(context_.get(), type, k, n));
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(),
                                                           repack_buffer_type(ggml_backend_get_device(cpu_.get()))));
    if (copies_.front()->extra == nullptr) {
      throw std::runtime_error("this ggml does not repack that type; build it for this machine, with GGML_NATIVE=ON");
    }
    for (ggml_tensor* copy : copies_) ggml_backend_tensor_set(copy, bytes.data(), 0, bytes.size());
  }

  // Returns a call, whose graph is built beforehand.
  std::function<void()> product(const HostArray& x, const HostArray& y, int threads) {
    const std::shared_ptr<ggml_context> context = make_context(2);
    ggml_tensor* input = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, x.columns(), x.rows());
    ggml_tensor* output = ggml_mul_mat(context.get(), copies_.front(), input);
    input->data = const_cast<void*>(x.view().data);
    output->data = const_cast<void*>(y.view().data);
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, output);
    ggml_backend_cpu_set_n_threads(cpu_.get(), threads);
    return [this, context, graph, output] {
      output->src[0] = copies_[next_++ % copies_.size()];
      ggml_backend_graph_compute(cpu_.get(), graph);
    };
  }

 private:
  ggml_backend_ptr cpu_{ggml_backend_cpu_init()};
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
  std::vector<ggml_tensor*> copies_;
  size_t next_ = 0;
};

// The least time of each, in milliseconds. They take turns, so that all meet the same disturbances.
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

// Of the last token's last band.
double error_of(const HostArray& x, const QuantizedMatrix& w, const HostArray& y) {
  const std::array last{x.rows() - 1};
  const View outputs{y.row(last[0]).last(band_rows * sizeof(float)).data(), DType::f32, 1, band_rows};
  return harness::relative_error({DType::f32, outputs},
                                 harness::exact_product(x.select_rows(last), w.slice_n(w.n() - band_rows, w.n())));
}

void compare(const Settings& settings, int64_t n, int64_t k) {
  const ggml_type type = settings.type == "q4_0" ? GGML_TYPE_Q4_0 : GGML_TYPE_Q4_K;
  std::vector<std::byte> bytes = quantize_weights(type, n, k);
  const QuantizedMatrix matrix = read_as_gguf(type, n, k, bytes);
  std::vector<PackedMatrix> copies;
  while (copies.size() * bytes.size() < rotated_bytes) {
    copies.push_back(unstable::force(pack(matrix, Device("cpu")), settings.kernel));
  }
  Ggml ggml(type, n, k, bytes, copies.size());
  size_t turn = 0;
  const auto next = [&]() -> const PackedMatrix& { return copies[turn++ % copies.size()]; };

  for (const int threads : settings.threads) {
    for (const int64_t m : settings.batches) {
      const HostArray x = harness::gaussian(DType::f32, m, k, 2);
      const std::vector<HostArray> y(3, HostArray(DType::f32, m, n));
      const auto ours = [&](Activations activations, const HostArray& out) {
        return [&, activations] {
          matmul(x.view(), next(), out.view(), {.threads = {threads}, .activations = activations});
        };
      };
      const std::vector<double> times =
          least_times({ggml.product(x, y[0], threads), ours(Activations::int16, y[1]), ours(Activations::int8, y[2]),
                       [&] { harness::plain_read(next().blob().data, bytes.size(), threads); }});
      fmt::print("{:>12} {:7} {:4} {:8.2f} {:8.2f} {:8.2f} {:6.2f} {:7.2f} {:6.2f}   {:.1e} {:.1e} {:.1e}\n",
                 fmt::format("{}x{}", n, k), threads, m, times[0], times[1], times[2], times[3], times[0] / times[1],
                 times[0] / times[2], error_of(x, matrix, y[0]), error_of(x, matrix, y[1]), error_of(x, matrix, y[2]));
      std::fflush(stdout);
    }
  }
}

// By the names of nybble's kernels.
std::string ggml_instruction_set() {
  if (ggml_cpu_has_avx512_vnni() != 0) return "avx512";
  if (ggml_cpu_has_avx2() != 0) return ggml_cpu_has_avx_vnni() != 0 ? "avxvnni" : "avx2";
  if (ggml_cpu_has_neon() != 0) return ggml_cpu_has_dotprod() != 0 ? "neondot" : "neon";
  return "portable";
}

void run(Settings settings) {
  const Device cpu("cpu");
  if (settings.kernel.empty()) settings.kernel = unstable::kernels(cpu).front();
  fmt::print("{}\n{}: nybble's {} kernel, and ggml {} built for {}, with its repack buffer\n", cpu.info().description,
             settings.type, settings.kernel, ggml_version(), ggml_instruction_set());
  if (ggml_instruction_set() != settings.kernel) {
    fmt::print("These differ, so the comparison is not fair: build ggml with GGML_NATIVE=ON, or pass --kernel.\n");
  }
  fmt::print("\n{:26}{:^33} {:^14}   {:^23}\n", "", "least ms", "over ggml", "error");
  fmt::print("       shape threads    M     ggml    int16     int8   read   int16   int8      ggml   int16    int8\n");
  for (const std::string& shape : settings.shapes) {
    const int64_t n = std::stoll(shape);
    const int64_t k = std::stoll(shape.substr(shape.find('x') + 1));
    if (n < band_rows || k < 256 || n % band_rows != 0 || k % 256 != 0)
      throw std::invalid_argument("N and K must be multiples of 256");
    compare(settings, n, k);
  }
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) {
  nybble::benchmarks::Settings settings;
  CLI::App app("Times nybble's CPU kernels beside ggml's");
  app.add_option("--type", settings.type)->transform(CLI::IsMember({"q4_0", "q4_K"}, CLI::ignore_case));
  app.add_option("--threads", settings.threads)->delimiter(',')->check(CLI::PositiveNumber);
  app.add_option("--batch", settings.batches)->delimiter(',')->check(CLI::PositiveNumber);
  app.add_option("--shape", settings.shapes)->delimiter(',');
  app.add_option("--kernel", settings.kernel);
  CLI11_PARSE(app, argc, argv);
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  try {
    nybble::benchmarks::run(settings);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "beside_ggml: %s\n", error.what());
    return 1;
  }
}
