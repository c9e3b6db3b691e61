#pragma once

#include <nybble/packed.h>
#include <nybble/device.hpp>
#include <nybble/matrix.hpp>

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace nybble {

// A stretch of device memory.
struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  size_t offset = 0;  // from `data` to the first of those bytes
};

class PackedMatrix {
 public:
  explicit PackedMatrix(std::shared_ptr<const nybble_packed> handle) : handle_(std::move(handle)) {}

  int64_t n() const { return info().n; }
  int64_t k() const { return info().k; }
  int64_t outputs() const { return info().outputs; }
  int64_t experts() const { return info().experts; }
  bool has_group_index() const { return info().has_group_index; }
  PackedMatrix expert(int64_t index) const {
    return PackedMatrix(detail::make(nybble_packed_free, nybble_packed_expert, handle(), index));
  }
  Device device() const { return Device(std::shared_ptr<const nybble_device>(handle_, info().device)); }

  // What `attach` needs. Both are valid while the matrix lives.
  Memory blob() const { return {info().blob, info().blob_bytes, info().blob_offset}; }
  std::span<const std::byte> descriptor() const {
    return {static_cast<const std::byte*>(info().descriptor), info().descriptor_bytes};
  }

  QuantizedMatrix unpack(void* stream = nullptr, const Threads& threads = {}) const {
    using namespace detail;
    return QuantizedMatrix(make(nybble_matrix_free, nybble_unpack, handle(), stream, address(to_c(threads))));
  }

  void dequantize(const View& weights, void* stream = nullptr, const Threads& threads = {}) const {
    using namespace detail;
    check(nybble_packed_dequantize(handle(), address(to_c(weights)), stream, address(to_c(threads))));
  }

  const nybble_packed* handle() const { return handle_.get(); }

 private:
  nybble_packed_info info() const {
    return detail::receive<nybble_packed_info>(NYBBLE_PACKED_INFO_INIT, nybble_packed_describe, handle());
  }

  std::shared_ptr<const nybble_packed> handle_;
};

enum class GateRows : nybble_gate_rows { halves = NYBBLE_GATE_HALVES, interleaved = NYBBLE_GATE_INTERLEAVED };

enum class GateActivation : nybble_gate_activation {
  silu = NYBBLE_SILU,
  gelu = NYBBLE_GELU,
  gelu_tanh = NYBBLE_GELU_TANH,
  clamped_swiglu = NYBBLE_CLAMPED_SWIGLU
};

// See nybble_gate.
struct Gate {
  GateRows rows = GateRows::halves;
  GateActivation activation = GateActivation::silu;
  float limit = 7;
  float sharpness = 1.702F;
};

struct PackOptions {
  Memory blob = {};  // the caller's; by default the library allocates
  void* stream = nullptr;
  Threads threads = {};
  std::optional<Gate> gate = {};
};

namespace detail {

inline std::vector<const nybble_matrix*> handles_of(std::span<const QuantizedMatrix> matrices) {
  std::vector<const nybble_matrix*> handles;
  handles.reserve(matrices.size());
  for (const QuantizedMatrix& matrix : matrices) handles.push_back(matrix.handle());
  return handles;
}

}  // namespace detail

inline size_t packed_bytes(const QuantizedMatrix& matrix, const Device& device) {
  return detail::receive<size_t>(0, nybble_packed_bytes, matrix.handle(), device.handle());
}

inline size_t packed_experts_bytes(std::span<const QuantizedMatrix> experts, const Device& device) {
  using namespace detail;
  return receive<size_t>(0, nybble_packed_experts_bytes, handles_of(experts).data(), experts.size(), device.handle());
}

inline PackedMatrix pack_experts(std::span<const QuantizedMatrix> experts, const Device& device,
                                 const PackOptions& options = {}) {
  using namespace detail;
  const nybble_threads threads = to_c(options.threads);
  const Gate gate = options.gate.value_or(Gate{});
  const nybble_gate c_gate{sizeof(nybble_gate), static_cast<nybble_gate_rows>(gate.rows),
                           static_cast<nybble_gate_activation>(gate.activation), gate.limit, gate.sharpness};
  const nybble_pack_options c_options{sizeof(nybble_pack_options),
                                      options.blob.data,
                                      options.blob.offset,
                                      options.blob.bytes,
                                      options.stream,
                                      &threads,
                                      options.gate ? &c_gate : nullptr};
  return PackedMatrix(make(nybble_packed_free, nybble_pack_experts, handles_of(experts).data(), experts.size(),
                           device.handle(), &c_options));
}

inline PackedMatrix pack(const QuantizedMatrix& matrix, const Device& device, const PackOptions& options = {}) {
  return pack_experts({&matrix, 1}, device, options);
}

inline PackedMatrix attach(const Device& device, std::span<const std::byte> descriptor, const Memory& blob) {
  return PackedMatrix(detail::make(nybble_packed_free, nybble_attach, device.handle(), descriptor.data(),
                                   descriptor.size(), blob.data, blob.offset, blob.bytes));
}

}  // namespace nybble
