// What a backend implements. Arguments arrive checked, and no view is empty.
#pragma once

#include <nybble/device.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "core/blob_writer.hpp"
#include "core/matrix.hpp"
#include "core/norm.hpp"
#include "core/routing.hpp"

namespace nybble::impl {

struct DeviceInfo {
  nybble_backend backend = 0;
  int index = 0;
  std::string name;
  std::string description;
  std::string problem;  // empty if the device can be used
  bool is_gpu = false;  // of OpenCL's devices
};

class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  Addressing addressing() const {
    return info_.backend == NYBBLE_BACKEND_OPENCL ? Addressing::buffers : Addressing::pointers;
  }
  bool is_host() const { return info_.backend == NYBBLE_BACKEND_CPU; }  // so its memory needs no copies
  // What a null stream stands for.
  virtual void* default_stream() const { return nullptr; }

  virtual void* allocate(size_t bytes) const = 0;
  virtual void free(void* memory) const noexcept = 0;
  // Copies follow the work on `stream`, and are complete when they return.
  virtual void write(const Memory& memory, const void* from, void* stream) const = 0;
  virtual void read(const Memory& memory, void* to, void* stream) const = 0;

  // The backend's layout, written and read on the host. It sees matrices in stored order, with no group index.
  // `lay_out` writes every byte, padding included.
  virtual size_t layout_bytes(const Format& stored) const = 0;
  virtual void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads) const = 0;
  virtual void read_layout(const std::byte* layout, QuantizedMatrix& stored, const Threads& threads) const = 0;

  // Whether the scales of each row lie close enough for a faster kernel, where the backend has one.
  virtual bool has_close_scales(const QuantizedMatrix& /*matrix*/) const { return false; }

  // Whatever calls need beside the blob, and must not wait for. The blob may not be written yet.
  virtual std::shared_ptr<const void> prepare(const PackedMatrix& /*w*/) const { return nullptr; }

  virtual void dequantize(const PackedMatrix& w, const View& weights, void* stream, const Threads& threads) const = 0;
  virtual void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                      const MatmulOptions& options) const = 0;
  virtual size_t scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& options) const = 0;
  // If it had that much.
  virtual bool would_use_scratch(const View& /*x*/, const PackedMatrix& /*w*/, const Epilogue& /*epilogue*/,
                                 MatmulOptions /*options*/) const {
    return false;
  }

  // Before any micro-batch of a call writes y.
  virtual void check_routed(const RoutedCall& /*call*/, const MatmulOptions& /*options*/) const {}
  // The call has at most max_pairs, or max_16_bit_pairs if the device takes them. The scratch is aligned and has
  // `routing_bytes`.
  virtual void multiply_routed(const RoutedCall& call, const MatmulOptions& options) const = 0;
  virtual size_t routing_bytes(std::span<const RoutedProduct> products, int64_t pairs, DType x_type) const = 0;
  virtual bool takes_more_16_bit_pairs() const { return false; }

  // Only CUDA is asked for it.
  virtual void rms_norm(const Norm& /*norm*/, void* /*stream*/, bool /*overlap_launches*/) const {}

  // For tests and benchmarks. The usual kernel comes first.
  virtual std::span<const char* const> kernel_names() const = 0;
  virtual std::string describe_facts() const { return ""; }
  virtual std::string describe_plan(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                                    const MatmulOptions& options) const = 0;
  virtual std::string describe_routed_plan(const View& x, int64_t /*choices*/, const PackedMatrix& w,
                                           const MatmulOptions& options) const {
    return describe_plan(x.slice_rows(0, 1), w, {}, options);
  }

 private:
  DeviceInfo info_;
};

}  // namespace nybble::impl
