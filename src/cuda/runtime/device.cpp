#include "cuda/runtime/device.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/packed.hpp"
#include "cuda/driver/current_device.hpp"
#include "cuda/fallback/launch.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/layout/tail.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/norm/launch.hpp"
#include "cuda/plan/text.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/products.hpp"

namespace nybble::impl::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const DeviceInfo& info) : Device(info), index_(info.index), products_(info) {
    const CurrentDevice current(index_);
    load_norm_kernels();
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
    require_on_device("x_scales", options.x_scales.data, options.stream);
    products_.matmul(x, w, epilogue, options);
  }

  size_t scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& options) const override {
    return products_.scratch_bytes(w, max_m, options);
  }

  bool would_use_scratch(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                         MatmulOptions options) const override {
    return products_.would_use_scratch(x, w, epilogue, options);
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
    products_.multiply_routed(call, options);
  }

  size_t routing_bytes(std::span<const RoutedProduct> products, int64_t pairs, DType x_type) const override {
    int64_t columns = 0;
    for (const RoutedProduct& product : products)
      columns = std::max(columns, prepared_columns(Layout(product.w->descriptor.stored)));
    // What serves f32 must also serve twice as many pairs in 16 bits.
    return Sorting::bytes(pairs * x_rows_per_token(x_type)) + pairs * columns * size_of(x_type);
  }

  bool takes_more_16_bit_pairs() const override { return true; }

  void rms_norm(const Norm& norm, void* stream, bool overlap_launches) const override {
    const CurrentDevice current(index_);
    require_on_device("x", norm.x.data, stream);
    require_on_device("the weight", norm.weight.data, stream);
    require_on_device("y", norm.y.data, stream);
    require_on_device("the residual", norm.residual.data, stream);
    require_on_device("the sum", norm.sum.data, stream);
    launch_norm(norm, overlap_launches && has_pdl(products_.gpu().arch), static_cast<cudaStream_t>(stream));
  }

  std::span<const char* const> kernel_names() const override {
    static constexpr std::array own_paths{arch_names.front(), arch_names.back()};
    if (products_.gpu().arch == Arch::hopper && !hopper_has_all_paths) return own_paths;
    return std::span(cuda::arch_names).subspan(static_cast<size_t>(products_.gpu().arch));
  }
  std::string describe_facts() const override { return describe(products_.gpu()); }
  std::string describe_plan(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                            const MatmulOptions& options) const override {
    return describe(products_.plan(x, w, epilogue, options));
  }
  std::string describe_routed_plan(const View& x, int64_t choices, const PackedMatrix& w,
                                   const MatmulOptions& options) const override {
    return describe(products_.routed_plan(x, choices, w, options));
  }

 private:
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction, cudaStream_t stream) const {
    const CurrentDevice current(index_);
    require_on_device("the device memory", direction == cudaMemcpyHostToDevice ? to : from, stream);
    check(cudaMemcpyAsync(to, from, bytes, direction, stream), "copying between host and device");
    check(cudaStreamSynchronize(stream), "waiting for the stream");
  }

  void require_on_device(const char* name, const void* pointer, void* stream) const {
    require_address(info(), name, pointer, stream);
  }

  int index_;
  Products products_;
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
