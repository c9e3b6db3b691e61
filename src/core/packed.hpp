// A matrix on a device. The blob is the backend's layout, the column map if there is one, and a stamp. A
// stack repeats that for each expert.
#pragma once

#include <nybble/packed.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "core/device.hpp"
#include "core/forced_plan.hpp"
#include "core/matrix.hpp"
#include "core/stamp.hpp"

namespace nybble::impl {

// All that is needed to make sense of a blob.
struct Descriptor {
  Format original;
  Format stored;
  bool mapped = false;
  size_t layout_bytes = 0;
  int64_t experts = 1;
  Gate gate = {};
  bool close_scales = false;  // see Device::has_close_scales; known only once the matrix is packed

  int64_t outputs() const { return gate.outputs(original.n); }

  size_t map_inputs_offset() const { return layout_bytes; }
  size_t map_groups_offset() const { return layout_bytes + stored.k * sizeof(int32_t); }
  size_t contents_bytes() const {
    return mapped ? map_groups_offset() + stored.groups * sizeof(int32_t) : layout_bytes;
  }
  size_t stamp_offset() const { return round_up(contents_bytes(), sizeof(Stamp)); }
  size_t matrix_bytes() const { return round_up<size_t>(stamp_offset() + sizeof(Stamp), NYBBLE_BLOB_ALIGNMENT); }
  size_t expert_pitch() const { return round_up<size_t>(matrix_bytes(), 256); }
  size_t blob_bytes() const { return (experts - 1) * expert_pitch() + matrix_bytes(); }
};

// A descriptor as callers hold it: its fields as words, and a checksum that also covers the backend and the layouts.
using SealedDescriptor = std::array<int64_t, 74>;

struct PackedMatrix {
  const std::byte* data(int64_t expert = 0) const { return blob.data() + expert * descriptor.expert_pitch(); }

  // For each stored column, its input or no_input. Null if every column is its own input.
  const int32_t* column_map(int64_t expert = 0) const {
    return descriptor.mapped ? reinterpret_cast<const int32_t*>(data(expert) + descriptor.map_inputs_offset())
                             : nullptr;
  }

  std::shared_ptr<const Device> device;
  Descriptor descriptor;
  SealedDescriptor sealed;
  Stamp stamp;
  Memory blob;
  std::shared_ptr<void> owned_blob = nullptr;  // null if the blob is the caller's
  std::optional<ForcedPlan> forced = std::nullopt;
  std::shared_ptr<const void> prepared = nullptr;  // see Device::prepare
};

Descriptor describe(std::span<const QuantizedMatrix* const> experts, const Gate& gate, const Device& device);

// With no `memory`, the blob is allocated.
PackedMatrix pack(std::span<const QuantizedMatrix* const> experts, const Gate& gate,
                  const std::shared_ptr<const Device>& device, const Memory& memory, void* stream,
                  const Threads& threads);

PackedMatrix attach(const std::shared_ptr<const Device>& device, std::span<const std::byte> sealed_descriptor,
                    const Memory& blob);

// For a matrix whose blob, or a copy of it, the host can read.
void require_stamp(const PackedMatrix& packed, const std::byte* blob);

PackedMatrix expert_of(PackedMatrix stack, int64_t expert);

// A second matrix over the same blob, which follows the plan.
PackedMatrix force(PackedMatrix packed, const std::string& plan);

QuantizedMatrix unpack(const PackedMatrix& packed, void* stream, const Threads& threads);

}  // namespace nybble::impl
