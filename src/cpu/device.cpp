#include "cpu/device.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <vector>

#include "core/error.hpp"
#include "core/host_memory.hpp"
#include "cpu/dequantize.hpp"
#include "cpu/kernels.hpp"
#include "cpu/matmul.hpp"
#include "cpu/routing.hpp"

namespace nybble::impl::cpu {
namespace {

const Kernel& kernel_of(const PackedMatrix& w) {
  if (!w.forced) return usable_kernels().front();
  require(w.forced->settings.empty(), "the plan has settings, but the kernel {} takes none", w.forced->kernel);
  return *std::ranges::find(usable_kernels(), w.forced->kernel, &Kernel::name);
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceInfo& info) : Device(info) {
    for (const Kernel& kernel : usable_kernels()) kernel_names_.push_back(kernel.name);
  }

  void* allocate(size_t bytes) const override {
    constexpr size_t cache_line = 64;
    void* memory = nullptr;
    if (posix_memalign(&memory, cache_line, bytes) != 0) {
      fail(NYBBLE_OUT_OF_MEMORY, "out of host memory while allocating {} bytes", bytes);
    }
    return prefer_huge_pages(memory, bytes);
  }
  void free(void* memory) const noexcept override { std::free(memory); }
  void write(const Memory& memory, const void* from, void* /*stream*/) const override {
    std::memcpy(memory.data(), from, memory.bytes);
  }
  void read(const Memory& memory, void* to, void* /*stream*/) const override {
    std::memcpy(to, memory.data(), memory.bytes);
  }

  size_t layout_bytes(const Format& stored) const override { return Layout(stored).bytes(); }
  void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads) const override {
    tiles::lay_out(stored, blob.next(layout_bytes(stored.format)), threads);
  }
  void read_layout(const std::byte* layout, QuantizedMatrix& stored, const Threads& threads) const override {
    tiles::read_layout(layout, stored, threads);
  }

  void dequantize(const PackedMatrix& w, const View& weights, void* /*stream*/, const Threads& threads) const override {
    require_stamp(w, w.data());
    cpu::dequantize(w, weights, threads);
  }
  void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
              const MatmulOptions& options) const override {
    require_stamp(w, w.data());
    cpu::matmul(kernel_of(w), x, w, 0, epilogue, options);
  }
  size_t scratch_bytes(const PackedMatrix& /*w*/, int64_t /*max_m*/, const MatmulOptions& /*options*/) const override {
    return 0;
  }

  void check_routed(const RoutedCall& call, const MatmulOptions& /*options*/) const override {
    for (const RoutedProduct& product : call.products) require_stamp(*product.w, product.w->data());
  }
  void multiply_routed(const RoutedCall& call, const MatmulOptions& options) const override {
    cpu::multiply_routed(std::array{&kernel_of(*call.products.front().w), &kernel_of(*call.products.back().w)}, call,
                         options);
  }
  size_t routing_bytes(std::span<const RoutedProduct> products, int64_t pairs, DType x_type) const override {
    return cpu::routing_bytes(*products[0].w, pairs, x_type);
  }

  std::span<const char* const> kernel_names() const override { return kernel_names_; }
  std::string describe_plan(const View& /*x*/, const PackedMatrix& w, const Epilogue& /*epilogue*/,
                            const MatmulOptions& options) const override {
    constexpr std::array names{"int16", "int8", "f32"};
    const Kernel& kernel = kernel_of(w);
    const Activations activations = activations_for(kernel, w.descriptor.stored, options.activations);
    return fmt::format("{} ({})", kernel.name, names.at(static_cast<size_t>(activations)));
  }

 private:
  std::vector<const char*> kernel_names_;
};

std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

DeviceInfo describe_device() {
  return {NYBBLE_BACKEND_CPU, 0, "cpu",
          fmt::format("{}, {}, {} threads", processor_name(), usable_kernels().front().name, Threads{}.workers()), ""};
}

std::shared_ptr<const Device> open_device(const DeviceInfo& info) { return std::make_shared<CpuDevice>(info); }

}  // namespace nybble::impl::cpu
