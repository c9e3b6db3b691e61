// What only CUDA has: streams, graphs, overlapping launches and a current device.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <future>
#include <iostream>

#include "conformance/cuda_streams.hpp"
#include "conformance/routed.hpp"
#include "core/refusal.hpp"

namespace nybble::conformance {
namespace {

size_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return free;
}

View rows_of(View view, int64_t first, int64_t count) {
  view.offset += first * view.row_stride * size_of(view.dtype);
  view.rows = count;
  return view;
}

// Captures the first use of several kinds of kernel, and replays them on two sets of x.
testing::AssertionResult first_calls_replay(const Target& target) {
  struct Layer {
    QuantizedMatrix matrix;
    PackedMatrix packed;
    CallKind kind;
    DeviceArray x;
    DeviceArray y;
    Buffer scratch;
  };
  std::vector<Layer> layers;
  const auto add = [&](const MatrixFormat& format, int64_t m, DType type) {
    const QuantizedMatrix matrix = random_matrix(format, 1);
    const PackedMatrix packed = target.pack(matrix);
    layers.push_back({matrix, packed, CallKind{m, type, type}, DeviceArray(target.device, type, m, format.k),
                      DeviceArray(target.device, type, m, format.n), Buffer(target.device, scratch_bytes(packed, m))});
  };
  add({256, 4096}, 1, DType::bf16);
  add({100, 1000, 32, DType::f16, true}, 16, DType::f16);
  add({.n = 48, .k = 512, .act_order = true}, 40, DType::f32);
  add({.n = 64, .k = 16384, .act_order = true}, 16, DType::f16);
  add({200, 2048}, 150, DType::bf16);

  const Stream stream = side_stream(target.device);
  const Graph graph = capture(stream, [&] {
    for (const Layer& layer : layers) {
      matmul(layer.x.view(), layer.packed, layer.y.view(),
             {.stream = stream.get(), .scratch = {layer.scratch.data(), layer.scratch.bytes()}});
    }
  });
  for (const uint64_t seed : {2, 3}) {
    for (Layer& layer : layers) layer.x.write(gaussian(layer.kind.x_type, layer.kind.m, layer.matrix.k(), seed));
    check(cudaGraphLaunch(graph.get(), stream.get()));
    check(cudaStreamSynchronize(stream.get()));
    for (const Layer& layer : layers) {
      auto result = Expected(layer.x.read(), layer.matrix, layer.kind).matches(layer.y.read());
      if (!result) return result << "\n  " << describe(layer.kind) << ", seed " << seed;
    }
  }
  return testing::AssertionSuccess();
}

[[noreturn]] void exit_with(const testing::AssertionResult& result) {
  std::cerr << result.message();
  std::exit(result ? EXIT_SUCCESS : EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe)
}

// Blocks of a model. Each call reads what the one before it wrote, and most overwrite what that one read.
class Chain {
 public:
  Chain(const Target& target, int64_t width, int64_t inner_width)
      : device_(target.device),
        square_(target.pack(random_matrix({width, width}, 1))),
        shuffled_(target.pack(random_matrix({.n = width, .k = width, .act_order = true}, 2))),
        up_(target.pack(random_matrix({inner_width, width, 32}, 3))),
        down_(target.pack(random_matrix({width, inner_width, 64, DType::f16, true}, 4))) {}

  void expect_overlap_changes_no_bit(int64_t m, DType type, int blocks, int runs) const {
    SCOPED_TRACE(describe(CallKind{m, type, type}));
    const Stream stream = side_stream(device_);
    const HostArray input = gaussian(type, m, square_.k(), 5);
    DeviceArray state(device_, input);
    const DeviceArray other(device_, type, m, square_.n());
    const DeviceArray inner(device_, type, m, up_.n());
    const Buffer scratch = poisoned_buffer(device_, scratch_bytes(down_, m));
    const auto enqueue = [&](bool synchronize) {
      int calls = 0;
      const auto call = [&](const DeviceArray& x, const PackedMatrix& w, const DeviceArray& y, MatmulOptions options) {
        options.stream = stream.get();
        if (++calls % 4 != 3) options.scratch = {scratch.data(), scratch.bytes()};
        matmul(x.view(), w, y.view(), options);
        if (synchronize) check(cudaStreamSynchronize(stream.get()));
      };
      for (int block = 0; block < blocks; ++block) {
        call(state, square_, other, {});
        call(other, shuffled_, state, {.bias = rows_of(other.view(), 0, 1)});
        call(state, square_, other, {.alpha = 0.5F});
        call(other, up_, inner, {});
        call(inner, down_, state, {.beta = 0.5F, .c = state.view()});
      }
    };

    enqueue(true);
    const HostArray expected = state.read();
    ASSERT_TRUE(std::ranges::all_of(expected.values(), [](double value) { return std::isfinite(value); }));
    const Graph graph = capture(stream, [&] { enqueue(false); });
    for (int run = 0; run < runs; ++run) {
      state.write(input);
      enqueue(false);
      ASSERT_TRUE(same_bits(state.read(stream.get()), expected)) << "launched directly, run " << run;
      state.write(input);
      check(cudaGraphLaunch(graph.get(), stream.get()));
      ASSERT_TRUE(same_bits(state.read(stream.get()), expected)) << "in a graph, run " << run;
    }
  }

 private:
  Device device_;
  PackedMatrix square_;
  PackedMatrix shuffled_;
  PackedMatrix up_;
  PackedMatrix down_;
};

CONFORMANCE_SUITE(Cuda, every_kernel(Backend::cuda));
CONFORMANCE_SUITE(CudaLarge, every_kernel(Backend::cuda));
CONFORMANCE_SUITE(CudaLargeMemory, every_device(Backend::cuda));

TEST_P(Cuda, CallsCanBeCaptured) { EXPECT_TRUE(first_calls_replay(target())); }

// Among the large ones because compute-sanitizer hangs on a program that starts itself again.
TEST_P(CudaLarge, FirstCallOfAProcessCanBeCaptured) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // runs this program anew, where a fork would inherit its state
  EXPECT_EXIT(exit_with(first_calls_replay(target())), testing::ExitedWithCode(EXIT_SUCCESS), "");
}

TEST_P(Cuda, DependentCalls) {
  const Chain chain(target(), 256, 640);
  chain.expect_overlap_changes_no_bit(3, DType::f16, 2, 1);
  chain.expect_overlap_changes_no_bit(200, DType::f16, 1, 1);
}

TEST_P(CudaLarge, DependentCalls) {
  const Chain chain(target(), 4096, 14336);
  for (const int64_t m : {1, 8, 16, 27, 100, 600}) chain.expect_overlap_changes_no_bit(m, DType::bf16, 4, 3);
  chain.expect_overlap_changes_no_bit(2, DType::f16, 4, 3);
  for (const int64_t m : {2, 8, 40}) chain.expect_overlap_changes_no_bit(m, DType::f32, 4, 3);
}

// With no scratch, act-order's gathers hold up loads from shared memory, which the next copy could then overtake.
TEST_P(CudaLarge, NoStageIsRefilledWhileItIsRead) {
  constexpr int64_t width = 4096;
  constexpr int64_t calls = 100;
  const PackedMatrix w = target().pack(random_matrix({.n = width, .k = width, .act_order = true}, 1));
  const Stream stream = side_stream(device());
  for (const DType type : {DType::f32, DType::bf16}) {
    for (const int64_t m : {8, 16, 40}) {
      const DeviceArray x(device(), gaussian(type, m, width, 2));
      const DeviceArray y(device(), DType::bf16, calls * m, width);
      const Graph graph = capture(stream, [&] {
        for (int64_t call = 0; call < calls; ++call)
          matmul(x.view(), w, rows_of(y.view(), call * m, m), {.stream = stream.get()});
      });
      check(cudaGraphLaunch(graph.get(), stream.get()));
      const HostArray all = y.read(stream.get());
      int64_t differing = 0;
      for (int64_t row = m; row < calls * m; ++row)
        differing += std::ranges::equal(all.row(row), all.row(row % m)) ? 0 : 1;
      EXPECT_EQ(differing, 0) << describe(CallKind{m, type, DType::bf16});
    }
  }
}

// Each block reads what the one before it wrote, and rewrites the scratch that that one read.
void expect_experts_replay(const Target& target, int64_t hidden, std::initializer_list<int64_t> batches) {
  const Stack gate_up(target, {{2 * hidden, hidden}, 6, Gate{}, DType::bf16}, 1);
  const Stack down(target, {{hidden, hidden}, 6}, 2);
  const ExpertLayer layer{gate_up.packed(), down.packed(), gate_up.bias()};
  const Stream stream = side_stream(target.device);
  for (const int64_t tokens : batches) {
    const HostRouting fixed = random_routing(tokens, 2, 6, Spread::uniform, 0);
    const DeviceRouting fixed_routes(target.device, fixed);
    DeviceRouting routes(target.device, fixed);
    const HostArray input = gaussian(DType::bf16, tokens, hidden, 3);
    const DeviceArray x(target.device, input);
    const DeviceArray between(target.device, input);
    const DeviceArray y(target.device, input);
    const Buffer scratch = poisoned_buffer(target.device, expert_block_scratch_bytes(layer, tokens, 2));
    const Graph graph = capture(stream, [&] {
      const MatmulOptions options{.stream = stream.get(), .scratch = {scratch.data(), scratch.bytes()}};
      expert_block(x.view(), layer, routes.get(), between.view(), options);
      expert_block(between.view(), layer, fixed_routes.get(), y.view(), options);
      expert_block(y.view(), layer, routes.get(), between.view(), options);
    });
    for (const uint64_t seed : {1, 2, 3}) {
      HostRouting routing = random_routing(tokens, 2, 6, Spread::skewed, seed);
      if (seed == 2) std::ranges::fill(routing.ids, -1);
      HostArray expected = input;
      for (const HostRouting& each : {routing, fixed, routing})
        expected = run_block(expected, gate_up, down, each, {DType::bf16});
      routes.write(routing);
      check(cudaGraphLaunch(graph.get(), stream.get()));
      ASSERT_TRUE(same_bits(between.read(stream.get()), expected)) << tokens << " tokens, seed " << seed;
    }
  }
}

TEST_P(Cuda, ExpertsReplayWithNewRouting) { expect_experts_replay(target(), 256, {1, 2, 70}); }
TEST_P(CudaLarge, ExpertsReplayWithNewRouting) { expect_experts_replay(target(), 2048, {1, 16, 64, 900}); }

TEST_P(CudaLarge, OneMatrixOnTwoStreams) {
  constexpr int64_t n = 1024;
  constexpr int64_t k = 4096;
  constexpr int64_t repeats = 500;
  const PackedMatrix packed = target().pack(random_matrix({n, k}, 6));
  const HostArray token = gaussian(DType::f16, 1, k, 6);
  const HostArray prompt = gaussian(DType::f16, 4096, k, 7);
  const HostArray token_alone = multiply(token, packed, DType::f16);
  const HostArray prompt_alone = multiply(prompt, packed, DType::f16);

  const DeviceArray token_x(device(), token);
  const DeviceArray token_y(device(), DType::f16, repeats, n);
  const DeviceArray prompt_x(device(), prompt);
  const DeviceArray prompt_y(device(), DType::f16, prompt.rows(), n);
  const Stream first = side_stream(device());
  const Stream second = side_stream(device());
  auto other_thread = std::async(std::launch::async, [&] {
    for (int run = 0; run < 2; ++run) matmul(prompt_x.view(), packed, prompt_y.view(), {.stream = second.get()});
  });
  for (int64_t i = 0; i < repeats; ++i) {
    matmul(token_x.view(), packed, rows_of(token_y.view(), i, 1), {.stream = first.get()});
  }
  other_thread.get();
  EXPECT_TRUE(same_bits(token_y.read(first.get()), token_alone.select_rows(std::vector<int64_t>(repeats, 0))));
  EXPECT_TRUE(same_bits(prompt_y.read(second.get()), prompt_alone));
}

TEST_P(Cuda, RefusesHostMemory) {
  const QuantizedMatrix matrix = random_matrix({24, 64}, 10);
  const PackedMatrix packed = target().pack(matrix);
  const HostArray host_x(DType::f16, 1, 64);
  const HostArray host_y(DType::f16, 1, 24);
  const DeviceArray x(device(), host_x);
  const DeviceArray y(device(), DType::f16, 1, 24);
  const HostArray before = y.read();
  EXPECT_TRUE(test::refuses([&] { matmul(host_x.view(), packed, y.view()); }, "x "));
  EXPECT_TRUE(test::refuses([&] { matmul(x.view(), packed, host_y.view()); }, "y "));
  EXPECT_TRUE(test::refuses([&] { matmul(x.view(), packed, y.view(), {.beta = 1, .c = host_y.view()}); }, "c "));
  EXPECT_TRUE(test::refuses([&] { matmul(x.view(), packed, y.view(), {.bias = host_y.view()}); }, "bias"));
  EXPECT_TRUE(same_bits(y.read(), before));
  EXPECT_TRUE(computes(matrix, packed, {}));
}

TEST_P(Cuda, LeavesAThreadWithoutAContextSo) {
  void* get_context = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &get_context, 12000, cudaEnableDefault));
  std::async(std::launch::async, [&] {
    EXPECT_TRUE(computes(target(), {24, 256}, {}));
    CUcontext context = nullptr;
    EXPECT_EQ(reinterpret_cast<decltype(&cuCtxGetCurrent)>(get_context)(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).get();
}

TEST_P(Cuda, KeepsTheCurrentDevice) {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "it takes a second GPU to make another device current";
  const int other = (device().info().index + 1) % count;
  check(cudaSetDevice(other));
  EXPECT_TRUE(computes(target(), {24, 256}, {}));
  int current = -1;
  check(cudaGetDevice(&current));
  EXPECT_EQ(current, other);
}

// These two watch the free memory of the whole GPU, which a sanitizer or another process would change.
TEST_P(CudaLargeMemory, MatmulAllocatesNothing) {
  const PackedMatrix packed = target().pack(random_matrix({.n = 256, .k = 4096, .act_order = true}, 11));
  const DeviceArray x(device(), gaussian(DType::f16, 64, 4096, 11));
  const DeviceArray y(device(), DType::f16, 64, 256);
  const Stream stream = side_stream(device());
  y.read(stream.get());  // whatever a stream's first use costs is not matmul's
  const size_t before = free_memory();
  for (const Target& kernel : kernels_of(device())) {
    for (int64_t m = 1; m <= 64; ++m) {
      matmul(rows_of(x.view(), 0, m), kernel.adopt(packed), rows_of(y.view(), 0, m), {.stream = stream.get()});
    }
    check(cudaStreamSynchronize(stream.get()));
    EXPECT_EQ(free_memory(), before) << kernel;
  }
}

TEST_P(CudaLargeMemory, PackingOnAFullDeviceFailsAndLeaksNothing) {
  const QuantizedMatrix matrix = random_matrix({16384, 8192}, 12);
  const size_t needed = target().pack(matrix).blob().bytes;
  check(cudaSetDevice(device().info().index));
  const size_t before = free_memory();
  {
    std::vector<Buffer> ballast;
    for (size_t bytes = before; bytes >= needed / 2;) {
      try {
        ballast.emplace_back(device(), bytes);
      } catch (const Error&) {
        bytes /= 2;
      }
    }
    EXPECT_TRUE(test::refuses([&] { target().pack(matrix); }, "memory", NYBBLE_OUT_OF_MEMORY));
  }
  EXPECT_GE(free_memory(), before);  // more, if the pressure made the driver give up a cache of its own
  EXPECT_TRUE(computes(target(), {24, 256}, {}));
}

}  // namespace
}  // namespace nybble::conformance
