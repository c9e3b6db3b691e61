// A matrix on a device. The blob is the backend's layout, followed by the column map if there is one.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "core/device.hpp"
#include "core/forced_plan.hpp"
#include "core/matrix.hpp"

namespace nybble::impl {

// All that is needed to make sense of a blob.
struct Descriptor {
  Format original;
  Format stored;
  bool mapped = false;
  size_t layout_bytes = 0;

  size_t map_inputs_offset() const { return layout_bytes; }
  size_t map_groups_offset() const { return layout_bytes + stored.k * sizeof(int32_t); }
  size_t blob_bytes() const { return mapped ? map_groups_offset() + stored.groups * sizeof(int32_t) : layout_bytes; }
};

// A descriptor as callers hold it: its fields as words, and a checksum that also covers the backend and the layouts.
using SealedDescriptor = std::array<int64_t, 59>;

struct PackedMatrix {
  // For each stored column, its input or no_input. Null if every column is its own input.
  const int32_t* column_map() const {
    return descriptor.mapped ? reinterpret_cast<const int32_t*>(blob.data() + descriptor.map_inputs_offset()) : nullptr;
  }

  std::shared_ptr<const Device> device;
  Descriptor descriptor;
  SealedDescriptor sealed;
  Memory blob;
  std::shared_ptr<void> owned_blob = nullptr;  // null if the blob is the caller's
  std::optional<ForcedPlan> forced = std::nullopt;
  std::shared_ptr<const void> prepared = nullptr;  // see Device::prepare
};

Descriptor describe(const QuantizedMatrix& matrix, const Device& device);

// With no `memory`, the blob is allocated.
PackedMatrix pack(const QuantizedMatrix& matrix, const std::shared_ptr<const Device>& device, const Memory& memory,
                  void* stream, const Threads& threads);

PackedMatrix attach(const std::shared_ptr<const Device>& device, std::span<const std::byte> sealed_descriptor,
                    const Memory& blob);

// A second matrix over the same blob, which follows the plan.
PackedMatrix force(PackedMatrix packed, const std::string& plan);

QuantizedMatrix unpack(const PackedMatrix& packed, void* stream, const Threads& threads);

}  // namespace nybble::impl
