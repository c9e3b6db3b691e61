#include "cuda/runtime/device.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/packed.hpp"
#include "cuda/common/add_slices.hpp"
#include "cuda/common/prepare_x.hpp"
#include "cuda/driver/current_device.hpp"
#include "cuda/fallback/launch.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemv/launch.hpp"
#include "cuda/layout/tail.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/plan/text.hpp"
#include "cuda/runtime/gpu.hpp"

namespace nybble::impl::cuda {
namespace {

Weights weights_of(const PackedMatrix& w, const MatmulOptions& options = {}) {
  const bool is_owned = w.owned_blob != nullptr;
  return {.blob = w.blob.data(),
          .column_map = w.column_map(),
          .layout = Layout(w.descriptor.stored),
          .expert_pitch = static_cast<int64_t>(w.descriptor.expert_pitch()),
          .close_scales = w.descriptor.close_scales,
          .unchanged = is_owned || options.blob_unchanged,
          .stamp = is_owned ? nullptr : reinterpret_cast<const Stamp*>(w.data() + w.descriptor.stamp_offset()),
          .wanted_stamp = w.stamp};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const DeviceInfo& info) : Device(info), index_(info.index) {
    const CurrentDevice current(index_);
    gpu_ = examine_gpu();
    load_fallback_kernels();
    load_sort_kernels();
    load_place_rows_kernels();
    load_combine_kernels();
    if (gpu_.arch == Arch::fallback) return;
    load_prepare_kernels();
    load_add_slices_kernel();
    const int max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    load_gemv_kernels(max_shared_bytes);
    load_gemm_kernels(max_shared_bytes, gpu_.arch == Arch::hopper);
  }

  void* allocate(size_t bytes) const override {
    const CurrentDevice current(index_);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    check(status, fmt::format("allocating {} bytes on {}", bytes, info().name).c_str());
    return memory;
  }
  void free(void* memory) const noexcept override {
    try {
      const CurrentDevice current(index_);
      cudaFree(memory);
    } catch (const Error&) {  // the device is lost or the process is ending, and the memory has gone with it
    }
  }
  void write(const Memory& memory, const void* from, void* stream) const override {
    copy(memory.data(), from, memory.bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream));
  }
  void read(const Memory& memory, void* to, void* stream) const override {
    copy(to, memory.data(), memory.bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream));
  }

  size_t layout_bytes(const Format& stored) const override { return Layout(stored).bytes(); }
  void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads) const override {
    cuda::lay_out(stored, blob, threads);
  }
  void read_layout(const std::byte* layout, QuantizedMatrix& stored, const Threads& threads) const override {
    cuda::read_layout(layout, stored, threads);
  }
  bool has_close_scales(const QuantizedMatrix& matrix) const override { return cuda::has_close_scales(matrix); }

  void dequantize(const PackedMatrix& w, const View& weights, void* stream, const Threads& /*threads*/) const override {
    const CurrentDevice current(index_);
    require_on_device("the blob", w.blob.data(), stream);
    require_on_device("the weights' view", weights.data, stream);
    launch_dequantize(weights_of(w), w.descriptor.gate, weights, static_cast<cudaStream_t>(stream));
  }

  void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
              const MatmulOptions& options) const override {
    const CurrentDevice current(index_);
    if (!w.owned_blob) require_on_device("the blob", w.blob.data(), options.stream);
    require_on_device("x", x.data, options.stream);
    require_on_device("y", epilogue.y.data, options.stream);
    require_on_device("c", epilogue.c.data, options.stream);
    require_on_device("the bias", epilogue.bias.data, options.stream);

    const Weights weights = weights_of(w, options);
    const Plan plan = plan_for(make_problem(x, weights, epilogue, options, arch_for(w)), w);
    if (plan.uses_scratch()) require_on_device("the scratch", options.scratch.data(), options.stream);
    auto* prepared = reinterpret_cast<std::byte*>(
        round_up<uintptr_t>(reinterpret_cast<uintptr_t>(options.scratch.data()), copy_bytes));
    std::byte* slice_sums = plan.reduces_in_scratch() ? prepared + prepared_bytes(weights.layout, x.rows) : nullptr;
    auto* stream = static_cast<cudaStream_t>(options.stream);
    const bool pdl = options.overlap_launches && has_pdl(plan.arch);
    for (int64_t first = 0; first < x.rows; first += plan.launch_tokens) {
      const int64_t count = std::min(plan.launch_tokens, x.rows - first);
      View rows = x.slice_rows(first, count);
      const Epilogue ending = epilogue.slice_rows(first, count);
      if (plan.prepares_x()) rows = launch_prepare(rows, weights, prepared, gpu_.sms, pdl, stream);
      launch_product(rows, weights, ending, {}, plan, slice_sums, pdl, stream);
    }
  }

  size_t scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& /*options*/) const override {
    return cuda::scratch_bytes(Layout(w.descriptor.stored), max_m, arch_for(w));
  }

  bool would_use_scratch(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                         MatmulOptions options) const override {
    const Weights weights = weights_of(w);
    options.scratch.bytes = SIZE_MAX;
    const Arch arch = arch_for(w);
    if (has_clusters(arch) && is_copyable(x, weights)) return false;  // quicker than recalling the plan
    return plan_for(make_problem(x, weights, epilogue, options, arch), w).uses_scratch();
  }

  void check_routed(const RoutedCall& call, const MatmulOptions& options) const override {
    const CurrentDevice current(index_);
    require_on_device("x", call.x.data, options.stream);
    require_on_device("y", call.epilogue.y.data, options.stream);
    require_on_device("c", call.epilogue.c.data, options.stream);
    require_on_device("the array of ids", call.routes.ids.data, options.stream);
    require_on_device("the array of weights", call.routes.weights.data, options.stream);
    require_on_device("the scratch", options.scratch.data(), options.stream);
    for (const RoutedProduct& product : call.products) {
      if (!product.w->owned_blob) require_on_device("the blob", product.w->blob.data(), options.stream);
      require_on_device("the bias", product.epilogue.bias.data, options.stream);
    }
  }

  void multiply_routed(const RoutedCall& call, const MatmulOptions& options) const override {
    const CurrentDevice current(index_);
    Sorting sorting(options.scratch.data(), call.routes, static_cast<int>(call.products[0].w->descriptor.experts));
    std::array<Plan, Sorting::max_products> plans{};
    const auto products = std::min(static_cast<int>(call.products.size()), Sorting::max_products);
    const auto plan_all = [&] {
      for (int i = 0; i < products; ++i) {
        Problem problem =
            make_routed_problem(call.products[i], call.routes.ids.rows, call.routes.ids.columns, call.x.dtype, options);
        problem.is_sorted = !sorting.is_lone;
        plans[i] = plan_for(problem, *call.products[i].w);
      }
    };
    sorting.is_lone = call.routes.ids.rows == 1;
    plan_all();
    // Only the GEMV reads the ids itself.
    if (sorting.is_lone && (plans[0].method != Method::gemv || plans[products - 1].method != Method::gemv)) {
      sorting.is_lone = false;
      plan_all();
    }
    std::array<Batches, Sorting::max_products> batches;
    bool pdl = options.overlap_launches;
    for (int i = 0; i < products; ++i) {
      batches[i] = sorting.is_lone ? Batches{.capacity = sorting.pairs, .lone = sorting.ids}
                                   : sorting.make_table(i, plans[i].batch_tokens());
      pdl = pdl && has_pdl(plans[i].arch);
    }

    auto* stream = static_cast<cudaStream_t>(options.stream);
    if (!sorting.is_lone) launch_sort(call, sorting, pdl, stream);
    for (int i = 0; i < products; ++i) {
      const Weights weights = weights_of(*call.products[i].w, options);
      View x = call.x_of(i);
      const bool is_weighted = i == 0 && call.routes.weights_on_input;
      if (plans[i].method != Method::none && (is_weighted || !is_copyable(x, weights))) {
        x = launch_place_rows(call, i, weights, sorting, options.scratch.data() + Sorting::bytes(sorting.pairs), pdl,
                              stream);
      } else if (i == 0) {
        batches[i].rows = sorting.is_lone ? nullptr : sorting.rows;
        batches[i].are_new = true;
      }
      launch_product(x, weights, call.products[i].epilogue, batches[i], plans[i], nullptr, pdl, stream);
    }
    launch_combine(call, sorting, pdl, stream);
  }

  size_t routing_bytes(std::span<const RoutedProduct> products, int64_t pairs, DType x_type) const override {
    int64_t columns = 0;
    for (const RoutedProduct& product : products)
      columns = std::max(columns, prepared_columns(Layout(product.w->descriptor.stored)));
    // What serves f32 must also serve twice as many pairs in 16 bits.
    return Sorting::bytes(pairs * x_rows_per_token(x_type)) + pairs * columns * size_of(x_type);
  }

  bool takes_more_16_bit_pairs() const override { return true; }

  std::span<const char* const> kernel_names() const override {
    static constexpr std::array own_paths{arch_names.front(), arch_names.back()};
    if (gpu_.arch == Arch::hopper && !hopper_has_all_paths) return own_paths;
    return std::span(cuda::arch_names).subspan(static_cast<size_t>(gpu_.arch));
  }
  std::string describe_facts() const override { return describe(gpu_); }
  std::string describe_plan(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                            const MatmulOptions& options) const override {
    return describe(plan_for(make_problem(x, weights_of(w), epilogue, options, arch_for(w)), w));
  }
  std::string describe_routed_plan(const View& x, int64_t choices, const PackedMatrix& w,
                                   const MatmulOptions& options) const override {
    const RoutedProduct product{&w, {.y = x, .gate = w.descriptor.gate}};
    return describe(plan_for(make_routed_problem(product, x.rows, choices, x.dtype, options), w));
  }

 private:
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction, cudaStream_t stream) const {
    const CurrentDevice current(index_);
    require_on_device("the device memory", direction == cudaMemcpyHostToDevice ? to : from, stream);
    check(cudaMemcpyAsync(to, from, bytes, direction, stream), "copying between host and device");
    check(cudaStreamSynchronize(stream), "waiting for the stream");
  }

  // A kernel that touches a host address takes the caller's whole context down with it, so it is worth asking first.
  void require_on_device(const char* name, const void* pointer, void* stream) const {
    if (pointer == nullptr) return;
    cudaPointerAttributes memory{};
    check(cudaPointerGetAttributes(&memory, pointer), "looking up an address");
    if (memory.type == cudaMemoryTypeUnregistered) {
      // Memory that a graph allocates for itself may not exist until the graph runs.
      cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
      check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture), "looking at the stream");
      require(capture != cudaStreamCaptureStatusNone, "{} is in host memory; it must be on {}", name, info().name);
    }
    require(memory.type != cudaMemoryTypeDevice || memory.device == index_, "{} is on cuda:{}; it must be on {}", name,
            memory.device, info().name);
  }

  void launch_product(const View& x, Weights w, const Epilogue& epilogue, Batches batches, const Plan& plan,
                      std::byte* slice_sums, bool pdl, cudaStream_t stream) const {
    if (plan.method == Method::none) return launch_fallback(x, w, epilogue, batches, stream);
    const auto launch_with = [&](const Epilogue& ending) {
      if (plan.method == Method::gemv)
        return launch_gemv(x, w, ending, batches, plan, slice_sums, gpu_.sms, pdl, stream);
      launch_gemm(x, w, ending, batches, plan, slice_sums, gpu_.sms, pdl, stream);
    };
    launch_with(epilogue);
    w.remainders = needs_remainders(w.layout, x.dtype);
    if (!w.remainders) return;
    if (batches.are_sorted()) ++batches.items_taken;  // the first launch has emptied its queue
    launch_with({.y = epilogue.y, .c = epilogue.y, .alpha = epilogue.alpha, .beta = 1});
  }

  Arch arch_for(const PackedMatrix& w) const { return w.forced ? read_forced(*w.forced).arch : gpu_.arch; }

  Plan plan_for(const Problem& problem, const PackedMatrix& w) const {
    return w.forced ? make_plan(problem, gpu_, read_forced(*w.forced)) : recall_plan(problem, gpu_);
  }

  int index_;
  Gpu gpu_{};
};

// Only the driver knows whether it can translate code for an older GPU, and asking it takes a context.
bool kernels_load(int index) {
  try {
    const CurrentDevice current(index);
    loaded_arch();
    return true;
  } catch (const Error&) {
    return false;
  }
}

DeviceInfo describe_device(int index) {
  DeviceInfo info{NYBBLE_BACKEND_CUDA, index, fmt::format("cuda:{}", index), "", ""};
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index); status != cudaSuccess) {
    info.problem = cudaGetErrorString(status);
    return info;
  }
  const int architecture = properties.major * 10 + properties.minor;
  info.description = fmt::format("{}, sm_{}, {} SMs, {} GiB", properties.name, architecture,
                                 properties.multiProcessorCount, properties.totalGlobalMem >> 30);
  if (!is_compiled_for(architecture) && !kernels_load(index)) {
    info.problem = fmt::format("this build has no code for sm_{0}; add {0} to CMAKE_CUDA_ARCHITECTURES (75 or later)",
                               architecture);
  }
  return info;
}

std::string why_no_devices(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return fmt::format("the NVIDIA driver supports CUDA {}, and this build needs {}", driver / 1000,
                     CUDART_VERSION / 1000);
}

}  // namespace

std::vector<DeviceInfo> list_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    return {{NYBBLE_BACKEND_CUDA, 0, "cuda", "", why_no_devices(status == cudaSuccess ? cudaErrorNoDevice : status)}};
  }
  std::vector<DeviceInfo> devices(count);
  for (int index = 0; index < count; ++index) devices[index] = describe_device(index);
  return devices;
}

std::shared_ptr<const Device> open_device(const DeviceInfo& info) { return std::make_shared<CudaDevice>(info); }

}  // namespace nybble::impl::cuda
