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

// A range of device memory.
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
  bool has_activation() const { return info().has_activation; }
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

enum class GateRows : nybble_gate_rows {
  halves = NYBBLE_GATE_HALVES,
  interleaved = NYBBLE_GATE_INTERLEAVED,
  ungated = NYBBLE_GATE_UNGATED
};

enum class GateActivation : nybble_gate_activation {
  silu = NYBBLE_GATE_SILU,
  gelu = NYBBLE_GATE_GELU,
  gelu_tanh = NYBBLE_GATE_GELU_TANH,
  clamped_swiglu = NYBBLE_GATE_CLAMPED_SWIGLU,
  squared_relu = NYBBLE_GATE_SQUARED_RELU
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

// The C options with the structs that they point to.
struct CPackOptions {
  explicit CPackOptions(const PackOptions& from)
      : threads(to_c(from.threads)),
        gate(gate_to_c(from.gate.value_or(Gate{}))),
        options{sizeof(nybble_pack_options), from.blob.data, from.blob.bytes, from.blob.offset, from.stream, &threads,
                from.gate ? &gate : nullptr} {}
  CPackOptions(const CPackOptions&) = delete;
  CPackOptions& operator=(const CPackOptions&) = delete;

  static nybble_gate gate_to_c(const Gate& from) {
    return {sizeof(nybble_gate), static_cast<nybble_gate_rows>(from.rows),
            static_cast<nybble_gate_activation>(from.activation), from.limit, from.sharpness};
  }
  const nybble_pack_options* get() const { return &options; }

  nybble_threads threads;
  nybble_gate gate;
  nybble_pack_options options;
};

}  // namespace detail

inline PackedMatrix pack(const QuantizedMatrix& matrix, const Device& device, const PackOptions& options = {}) {
  using namespace detail;
  return PackedMatrix(
      make(nybble_packed_free, nybble_pack, matrix.handle(), device.handle(), CPackOptions(options).get()));
}

inline PackedMatrix pack_experts(const std::vector<QuantizedMatrix>& experts, const Device& device,
                                 const PackOptions& options = {}) {
  using namespace detail;
  return PackedMatrix(make(nybble_packed_free, nybble_pack_experts, handles_of(experts).data(), experts.size(),
                           device.handle(), CPackOptions(options).get()));
}

inline size_t packed_bytes(const QuantizedMatrix& matrix, const Device& device, const PackOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_packed_bytes, matrix.handle(), device.handle(), CPackOptions(options).get());
}

inline size_t packed_experts_bytes(const std::vector<QuantizedMatrix>& experts, const Device& device,
                                   const PackOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_packed_experts_bytes, handles_of(experts).data(), experts.size(), device.handle(),
                         CPackOptions(options).get());
}

inline PackedMatrix attach(const Device& device, std::span<const std::byte> descriptor, const Memory& blob) {
  return PackedMatrix(detail::make(nybble_packed_free, nybble_attach, device.handle(), descriptor.data(),
                                   descriptor.size(), blob.data, blob.bytes, blob.offset));
}

}  // namespace nybble
