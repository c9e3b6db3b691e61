// The CPU kernels beside ggml's, on the same weights and f32 activations, with the weights coming from memory.
//
//   beside_ggml [--type q4_0|q4_K|q5_K|q6_K|q8_0] [--threads 1,2] [--batch 1,2,...] [--shape NxK,...] [--kernel NAME]
#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nybble/nybble.hpp>
#include <nybble/unstable.hpp>

#include <map>

#include "ggml_peer.hpp"
#include "harness/accuracy.hpp"
#include "harness/plain_read.hpp"
#include "harness/random.hpp"

namespace nybble::benchmarks {
namespace {

using harness::HostArray;

std::map<std::string, ggml_type> types() {
  std::map<std::string, ggml_type> by_name;
  for (const ggml_type type : {GGML_TYPE_Q4_0, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0}) {
    by_name[ggml_type_name(type)] = type;
  }
  return by_name;
}

struct Settings {
  std::string type = "q4_0";
  std::vector<int> threads{1, 2};
  std::vector<int64_t> batches{1, 2, 4, 8, 16, 64, 512};
  std::vector<std::string> shapes{"4096x4096", "14336x4096", "4096x14336"};
  std::string kernel;
};

// Copies of one matrix multiplied in turn. As in llama.cpp, they lie in ggml's repack buffer if it takes the type.
class Ggml {
 public:
  Ggml(ggml_type type, int64_t n, int64_t k, std::span<const std::byte> bytes, size_t copies)
      : context_(make_context(copies)) {
    for (size_t i = 0; i < copies; ++i) copies_.push_back(ggml_new_tensor_2d(context_.get(), type, k, n));
    buffer_ = can_repack(type, n, k, cpu_.get())
                  ? allocate_repacked(context_.get(), cpu_.get())
                  : ggml_backend_buffer_ptr(ggml_backend_alloc_ctx_tensors(context_.get(), cpu_.get()));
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

// Of the last token's last outputs.
double error_of(const HostArray& x, const QuantizedMatrix& w, const HostArray& y) {
  const std::array last{x.rows() - 1};
  const View outputs{y.row(last[0]).last(repeated_rows * sizeof(float)).data(), DType::f32, 1, repeated_rows};
  return harness::relative_error({DType::f32, outputs},
                                 harness::exact_product(x.select_rows(last), w.slice_n(w.n() - repeated_rows, w.n())));
}

void compare(const Settings& settings, int64_t n, int64_t k) {
  const ggml_type type = types().at(settings.type);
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

void run(Settings settings) {
  const Device cpu("cpu");
  if (settings.kernel.empty()) settings.kernel = unstable::kernels(cpu).front();
  print_contestants(settings.type, settings.kernel);
  fmt::print("\n{:26}{:^33} {:^14}   {:^23}\n", "", "least ms", "over ggml", "error");
  fmt::print("       shape threads    M     ggml    int16     int8   read   int16   int8      ggml   int16    int8\n");
  for (const std::string& shape : settings.shapes) {
    const int64_t n = std::stoll(shape);
    const int64_t k = std::stoll(shape.substr(shape.find('x') + 1));
    if (n < repeated_rows || k < 256 || n % repeated_rows != 0 || k % 256 != 0)
      throw std::invalid_argument("N and K must be multiples of 256");
    compare(settings, n, k);
  }
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) {
  nybble::benchmarks::Settings settings;
  CLI::App app("Times nybble's CPU kernels beside ggml's");
  app.add_option("--type", settings.type)->transform(CLI::IsMember(nybble::benchmarks::types(), CLI::ignore_case));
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
