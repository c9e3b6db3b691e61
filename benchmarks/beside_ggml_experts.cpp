// A block of experts on the CPU, beside the same block built from ggml's mul_mat_id: Q4_0, SiLU and f32 activations.
//
//   beside_ggml_experts [--threads 2] [--batch 1,16,...]
#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nybble/unstable.hpp>

#include "ggml_peer.hpp"
#include "harness/experts.hpp"
#include "harness/models.hpp"
#include "harness/random.hpp"

namespace nybble::benchmarks {
namespace {

using harness::HostArray;
using harness::HostRouting;
using harness::Model;

// Every expert has the same weights, in memory of its own.
struct Weights {
  Weights(int64_t n, int64_t k, int64_t experts, const std::optional<Gate>& gate)
      : bytes(quantize_weights(GGML_TYPE_Q4_0, n, k)),
        host{std::vector(experts, read_as_gguf(GGML_TYPE_Q4_0, n, k, bytes)), gate} {}

  PackedMatrix pack() const { return pack_experts(host.matrices, Device("cpu"), {.gate = host.gate}); }

  ggml_tensor* declare(ggml_context* context) const {
    return ggml_new_tensor_3d(context, GGML_TYPE_Q4_0, host.matrices[0].k(), host.matrices[0].n(),
                              std::ssize(host.matrices));
  }

  void fill(ggml_tensor* tensor) const {
    std::vector<std::byte> all;
    for (size_t i = 0; i < host.matrices.size(); ++i) all.insert(all.end(), bytes.begin(), bytes.end());
    ggml_backend_tensor_set(tensor, all.data(), 0, all.size());
  }

  std::vector<std::byte> bytes;
  harness::HostExperts host;
};

// As llama.cpp builds it. The graph reads the routing where it lies.
class GgmlBlock {
 public:
  GgmlBlock(ggml_tensor* gate_up, ggml_tensor* down, const HostArray& x, HostRouting& routing, const HostArray& y,
            ggml_backend_t cpu)
      : context_(make_context(8 + 2 * routing.choices)), graph_(ggml_new_graph(context_.get())) {
    ggml_context* context = context_.get();
    ggml_tensor* input = ggml_new_tensor_3d(context, GGML_TYPE_F32, x.columns(), 1, x.rows());
    ggml_tensor* ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, routing.choices, x.rows());
    ggml_tensor* weights = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, routing.choices, x.rows());
    ggml_tensor* hidden = ggml_swiglu(context, ggml_mul_mat_id(context, gate_up, input, ids));
    ggml_tensor* pairs = ggml_mul(context, ggml_mul_mat_id(context, down, hidden, ids), weights);
    const auto choice = [&](int64_t i) {
      return ggml_view_2d(context, pairs, x.columns(), x.rows(), pairs->nb[2], i * pairs->nb[1]);
    };
    ggml_tensor* sum = choice(0);
    for (int64_t i = 1; i < routing.choices; ++i) sum = ggml_add(context, sum, choice(i));
    input->data = const_cast<void*>(x.view().data);
    ids->data = routing.ids.data();
    weights->data = routing.weights.data();
    sum->data = const_cast<void*>(y.view().data);
    ggml_build_forward_expand(graph_, sum);
    buffer_.reset(ggml_backend_alloc_ctx_tensors(context, cpu));
  }

  ggml_cgraph* graph() const { return graph_; }

 private:
  ggml_context_ptr context_;
  ggml_cgraph* graph_;
  ggml_backend_buffer_ptr buffer_;
};

void compare(const Model& model, const std::vector<int64_t>& batches, int threads) {
  const Weights gate_up(2 * model.intermediate, model.hidden, model.experts, Gate{});
  const Weights down(model.hidden, model.intermediate, model.experts, {});
  const ggml_backend_ptr cpu(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(cpu.get(), threads);
  const ggml_context_ptr context = make_context(2);
  const std::array stacks{gate_up.declare(context.get()), down.declare(context.get())};
  const ggml_backend_buffer_ptr buffer = allocate_repacked(context.get(), cpu.get());
  gate_up.fill(stacks[0]);
  down.fill(stacks[1]);
  const ExpertLayer layer{gate_up.pack(), down.pack()};

  for (const int64_t tokens : batches) {
    HostRouting routing = harness::random_routing(tokens, model.choices, model.experts, harness::Spread::uniform, 1);
    const HostArray x = harness::gaussian(DType::f32, tokens, model.hidden, 2);
    const std::vector<HostArray> y(3, HostArray(DType::f32, tokens, model.hidden));
    const GgmlBlock block(stacks[0], stacks[1], x, routing, y[0], cpu.get());
    const Buffer scratch(Device("cpu"), expert_block_scratch_bytes(layer, tokens, model.choices));
    // Each call moves on to other experts, so that it finds none of them in a cache.
    int64_t turn = 0;
    const std::vector<int32_t> first_ids = routing.ids;
    const auto reroute = [&] {
      ++turn;
      const int64_t shift = turn * model.choices + turn / 3;
      std::ranges::transform(first_ids, routing.ids.begin(),
                             [&](int32_t id) { return static_cast<int32_t>((id + shift) % model.experts); });
    };
    const auto ours = [&](Activations activations, const HostArray& out) {
      return [&, activations] {
        reroute();
        expert_block(x.view(), layer, {tokens, model.choices, routing.ids.data(), routing.weights.data()}, out.view(),
                     {.scratch = {scratch.data(), scratch.bytes()}, .threads = {threads}, .activations = activations});
      };
    };
    const auto theirs = [&] {
      reroute();
      ggml_backend_graph_compute(cpu.get(), block.graph());
    };
    const std::vector<double> times =
        least_times({theirs, ours(Activations::int16, y[1]), ours(Activations::int8, y[2])});
    const std::array last{tokens - 1};
    const HostArray exact =
        harness::exact_block(x.select_rows(last), gate_up.host, down.host, routing.select_tokens(last), DType::f32);
    const auto error = [&](int i) { return harness::relative_error(y[i].select_rows(last), exact); };
    fmt::print("{:>14} {:6} {:8.2f} {:8.2f} {:8.2f} {:7.2f} {:6.2f}   {:.1e} {:.1e} {:.1e}\n", model.name, tokens,
               times[0], times[1], times[2], times[0] / times[1], times[0] / times[2], error(0), error(1), error(2));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) {
  using namespace nybble;
  int threads = 2;
  std::vector<int64_t> batches{1, 16, 64, 512};
  CLI::App app("Times nybble's block of experts on the CPU beside ggml's");
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  app.add_option("--batch", batches)->delimiter(',')->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  try {
    benchmarks::print_contestants("q4_0", unstable::kernels(Device("cpu")).front());
    fmt::print("\n{:22}{:^26} {:^14}   {:^23}\n", "", "least ms", "over ggml", "error");
    fmt::print("         model tokens     ggml    int16     int8   int16   int8      ggml   int16    int8\n");
    for (const harness::Model& model : harness::models) {
      if (model.experts != 0) benchmarks::compare(model, batches, threads);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "beside_ggml_experts: %s\n", error.what());
    return 1;
  }
}
