// Times replays of a CUDA graph of back-to-back calls by events, so that the host's cost of launching does not count.
// This program has a CUDA runtime of its own. It shares the device's primary context, and so streams and memory, with
// the library's.
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "harness/device_array.hpp"
#include "harness/timer/cublas.hpp"
#include "harness/timer/timer.hpp"
#include "harness/timing.hpp"

namespace nybble::harness {
namespace {

constexpr int64_t runs_to_hide_graph_launch = 48;
constexpr double long_replay_seconds = 10e-3;
constexpr double warm_up_seconds = 5e-3;
constexpr double timed_seconds = 20e-3;
constexpr int64_t min_replays = 5;
constexpr int64_t max_replays = 50;

constexpr int cta_threads = 256;
constexpr int loads_per_thread = 8;
constexpr int spacer_values = 4096;  // one token's activations

// The limit: read the bytes and do nothing with them. Like the library's kernels, it starts on its weights while its
// predecessor still runs.
__global__ void __launch_bounds__(cta_threads)
    read_words(const uint4* __restrict__ words, size_t count, uint32_t* sink) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  uint4 loaded[loads_per_thread];
#pragma unroll
  for (int i = 0; i < loads_per_thread; ++i) {
    const size_t at = (size_t{blockIdx.x} * loads_per_thread + i) * cta_threads + threadIdx.x;
    loaded[i] = at < count ? __ldcs(words + at) : uint4{};
  }
  uint32_t seen = 0;
#pragma unroll
  for (const uint4& word : loaded) seen ^= word.x ^ word.y ^ word.z ^ word.w;

  // The last CTA keeps the calls in order. The other test hardly ever holds, but makes every load necessary.
  if (blockIdx.x == gridDim.x - 1 || seen == 0x9e3779b9U) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    *sink = seen;
  }
}

// Stands for the norm or activation between two products of a model, which knows nothing of PDL.
__global__ void spacer(float* values) {
  float& value = values[blockIdx.x * cta_threads + threadIdx.x];
  value = 0.5F * value + 1;
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

template <auto destroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    destroy(handle);
  }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using Replay = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
template <class Value>
using DeviceArray = Owned<Value*, cudaFree>;

template <class Value>
DeviceArray<Value> allocate(size_t count) {
  Value* values = nullptr;
  check(cudaMalloc(&values, count * sizeof(Value)), "allocating memory");
  return DeviceArray<Value>(values);
}

int64_t times_within(double budget, double seconds, int64_t least, int64_t most) {
  return static_cast<int64_t>(std::clamp<double>(budget / seconds, least, most));
}

class CudaTimer final : public Timer {
 public:
  explicit CudaTimer(const Device& device) : device_(device) {
    check(cudaSetDevice(device.info().index), "choosing the device");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
    sink_ = allocate<uint32_t>(1);
    spacer_values_ = allocate<float>(spacer_values);
    check(cudaMemsetAsync(spacer_values_.get(), 0, spacer_values * sizeof(float), stream), "clearing memory");

    // What counts is the code that was loaded: a Hopper card may be running a build for an older one.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, read_words), "loading the plain read");
    read_can_overlap_ = attributes.ptxVersion >= 90;
  }

  bool has_launch_modes() const override { return true; }
  void* stream() const override { return stream_.get(); }
  void wait() override { check(cudaStreamSynchronize(stream_.get()), "running the benchmark"); }

  void copy(const Memory& to, const Memory& from) override {
    check(cudaMemcpyAsync(address_of(to), address_of(from), from.bytes, cudaMemcpyDeviceToDevice, stream_.get()),
          "copying the weights");
  }

  void plain_read(const Memory& memory, bool overlap_launches) override {
    constexpr size_t words_per_cta = cta_threads * loads_per_thread;
    const size_t words = (memory.bytes + sizeof(uint4) - 1) / sizeof(uint4);
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;

    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>((words + words_per_cta - 1) / words_per_cta));
    config.blockDim = dim3(cta_threads);
    config.stream = stream_.get();
    config.attrs = &overlap;
    config.numAttrs = overlap_launches && read_can_overlap_ ? 1 : 0;
    check(
        cudaLaunchKernelEx(&config, read_words, reinterpret_cast<const uint4*>(address_of(memory)), words, sink_.get()),
        "launching the plain read");
  }

  DenseProduct* dense_product() override {
    if (!cublas_) cublas_ = load_cublas(device_, stream_.get());
    return cublas_.get();
  }

  std::vector<double> seconds_per_run(const std::vector<TimedWork>& works) override {
    std::vector<int64_t> runs;
    std::vector<Replay> graphs;
    for (const TimedWork& work : works) graphs.push_back(capture(work, runs.emplace_back(runs_per_graph(work))));
    const auto rounds = [&](int64_t count) {
      size_t turn = 0;
      return time_each(count * std::ssize(works), [&] {
        check(cudaGraphLaunch(graphs[turn++ % works.size()].get(), stream_.get()), "launching a graph");
      });
    };

    // The first replay also uploads the graph.
    const std::optional<int64_t> given = works.front().rotations;
    const double rough_seconds = rounds(given ? 1 : 2).end()[-std::ssize(works)];
    if (!given) rounds(times_within(warm_up_seconds, rough_seconds, 0, max_replays));
    for (const TimedWork& work : works) {
      for (const View& view : work.outputs) {
        const Memory output = memory_of(view);
        check(cudaMemsetAsync(address_of(output), static_cast<int>(poison), output.bytes, stream_.get()),
              "poisoning the output");
      }
    }
    const std::vector<double> all =
        rounds(given.value_or(times_within(timed_seconds, rough_seconds, min_replays, max_replays)));
    std::vector<double> seconds;
    for (size_t work = 0; work < works.size(); ++work) {
      std::vector<double> own;
      for (size_t turn = work; turn < all.size(); turn += works.size()) own.push_back(all[turn]);
      seconds.push_back(median(own) / static_cast<double>(runs[work]));
    }
    return seconds;
  }

 private:
  void start_run(const TimedWork& work) {
    for (const auto& call : work.calls) {
      call();
      if (work.launch != Launch::spaced) continue;
      spacer<<<spacer_values / cta_threads, cta_threads, 0, stream_.get()>>>(spacer_values_.get());
      check(cudaGetLastError(), "launching the spacer");
    }
  }

  // Whole rotations, so that each replay goes on where the last one ended. Slow runs make do with one.
  int64_t runs_per_graph(const TimedWork& work) {
    if (work.rotations) return work.copies;
    const double run_seconds = time_each(2, [&] { start_run(work); }).back();
    const int64_t wanted = std::max<int64_t>(2, (runs_to_hide_graph_launch + work.copies - 1) / work.copies);
    return work.copies * times_within(long_replay_seconds, run_seconds * static_cast<double>(work.copies), 1, wanted);
  }

  Replay capture(const TimedWork& work, int64_t runs) {
    cudaGraph_t captured = nullptr;
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal), "capturing a graph");
    try {
      for (int64_t i = 0; i < runs; ++i) start_run(work);
    } catch (...) {
      // No memory can be freed while a capture is open.
      if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &captured), "capturing a graph");
    const Graph graph(captured);
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, graph.get(), 0), "instantiating a graph");
    return Replay(replay);
  }

  Event record_event() {
    cudaEvent_t created = nullptr;
    check(cudaEventCreate(&created), "creating an event");
    Event event(created);
    check(cudaEventRecord(event.get(), stream_.get()), "recording an event");
    return event;
  }

  // Queues all the runs before it waits, so that the device never idles between two of them.
  std::vector<double> time_each(int64_t runs, const std::function<void()>& start) {
    std::vector<Event> marks;
    marks.push_back(record_event());
    for (int64_t run = 0; run < runs; ++run) {
      start();
      marks.push_back(record_event());
    }
    wait();

    std::vector<double> seconds;
    for (int64_t run = 0; run < runs; ++run) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, marks[run].get(), marks[run + 1].get()), "reading an event");
      seconds.push_back(milliseconds * 1e-3);
    }
    return seconds;
  }

  Device device_;
  Stream stream_;
  std::unique_ptr<DenseProduct> cublas_;
  DeviceArray<uint32_t> sink_;
  DeviceArray<float> spacer_values_;
  bool read_can_overlap_ = false;
};

}  // namespace

std::unique_ptr<Timer> make_cuda_timer(const Device& device) { return std::make_unique<CudaTimer>(device); }

}  // namespace nybble::harness
