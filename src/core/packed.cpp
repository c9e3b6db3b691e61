#include "core/packed.hpp"

#include <nybble/packed.h>

#include <cstring>
#include <string_view>

#include "core/column_map.hpp"
#include "core/error.hpp"

namespace nybble::impl {
namespace {

// FNV-1a, field by field because the bytes between fields mean nothing.
uint64_t checksum(const Descriptor& descriptor, const Device& device) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&hash](auto... values) { ((hash = (hash ^ static_cast<uint64_t>(values)) * 0x100000001b3), ...); };
  for (const char letter : std::string_view(NYBBLE_VERSION)) mix(letter);
  for (const Format* format : {&descriptor.original, &descriptor.stored}) {
    mix(format->n, format->k, format->group_size, format->groups, format->scale_type,
        load_unaligned<uint8_t>(&format->signed_codes), load_unaligned<uint8_t>(&format->has_zeros));
  }
  mix(load_unaligned<uint8_t>(&descriptor.mapped), descriptor.layout_bytes, device.info().backend);
  return hash;
}

void require_blob(std::span<std::byte> blob, const Descriptor& descriptor) {
  require(blob.data() != nullptr, "the blob is null; this matrix needs {} bytes", descriptor.blob_bytes());
  require(blob.size() >= descriptor.blob_bytes(), "the blob has {} bytes; this matrix needs {}", blob.size(),
          descriptor.blob_bytes());
  require(reinterpret_cast<uintptr_t>(blob.data()) % NYBBLE_BLOB_ALIGNMENT == 0,
          "the blob starts at {}; it must be aligned to {} bytes", fmt::ptr(blob.data()), NYBBLE_BLOB_ALIGNMENT);
}

void write_blob(const QuantizedMatrix& matrix, const Descriptor& descriptor, const Device& device, std::byte* blob,
                const Threads& threads) {
  if (!descriptor.mapped) return device.lay_out(matrix, blob, threads);
  const ColumnMap map = map_columns(matrix, descriptor.stored);
  device.lay_out(to_stored_order(matrix, descriptor.stored, map, threads), blob, threads);
  std::memcpy(blob + descriptor.map_inputs_offset(), map.inputs.data(), std::span(map.inputs).size_bytes());
  std::memcpy(blob + descriptor.map_groups_offset(), map.groups.data(), std::span(map.groups).size_bytes());
}

QuantizedMatrix read_blob(const std::byte* blob, const Descriptor& descriptor, const Device& device,
                          const Threads& threads) {
  QuantizedMatrix stored(descriptor.stored);
  device.read_layout(blob, stored, threads);
  if (!descriptor.mapped) return stored;
  ColumnMap map{std::vector<int32_t>(descriptor.stored.k), std::vector<int32_t>(descriptor.stored.groups)};
  std::memcpy(map.inputs.data(), blob + descriptor.map_inputs_offset(), std::span(map.inputs).size_bytes());
  std::memcpy(map.groups.data(), blob + descriptor.map_groups_offset(), std::span(map.groups).size_bytes());
  return to_input_order(stored, descriptor.original, map, threads);
}

// Host memory that stands in for a blob which the host cannot address; null for one that it can.
std::unique_ptr<std::byte[]> staging_for(const PackedMatrix& packed) {
  if (packed.device->info().backend == NYBBLE_CPU) return nullptr;
  return std::make_unique_for_overwrite<std::byte[]>(packed.descriptor().blob_bytes());
}

}  // namespace

Descriptor describe(const QuantizedMatrix& matrix, const Device& device) {
  const Format stored = stored_format(matrix);
  return {.original = matrix.format,
          .stored = stored,
          .mapped = !matrix.group_index.empty(),
          .layout_bytes = device.layout_bytes(stored)};
}

PackedMatrix pack(const QuantizedMatrix& matrix, const std::shared_ptr<const Device>& device,
                  std::span<std::byte> memory, void* stream, const Threads& threads) {
  const Descriptor descriptor = describe(matrix, *device);
  PackedMatrix packed{.device = device, .sealed = {descriptor, checksum(descriptor, *device)}, .blob = memory.data()};
  if (memory.data() == nullptr && memory.empty()) {
    packed.owned_blob.reset(device->allocate(descriptor.blob_bytes()), [device](void* blob) { device->free(blob); });
    packed.blob = static_cast<std::byte*>(packed.owned_blob.get());
  } else {
    require_blob(memory, descriptor);
  }
  const auto staging = staging_for(packed);
  write_blob(matrix, descriptor, *device, staging ? staging.get() : packed.blob, threads);
  if (staging) device->write(packed.blob, staging.get(), descriptor.blob_bytes(), stream);
  return packed;
}

PackedMatrix attach(const std::shared_ptr<const Device>& device, std::span<const std::byte> sealed_descriptor,
                    std::span<std::byte> blob) {
  require(sealed_descriptor.size() == sizeof(SealedDescriptor), "the descriptor has {} bytes; it must have {}",
          sealed_descriptor.size(), sizeof(SealedDescriptor));
  const auto sealed = load_unaligned<SealedDescriptor>(sealed_descriptor.data());
  require(sealed.checksum == checksum(sealed.descriptor, *device),
          "the descriptor is damaged, or comes from another backend than {}'s or another version than {}; "
          "unpack the matrix where it was packed, and pack it again here",
          device->info().name, NYBBLE_VERSION);
  require_blob(blob, sealed.descriptor);
  return {.device = device, .sealed = sealed, .blob = blob.data()};
}

QuantizedMatrix unpack(const PackedMatrix& packed, void* stream, const Threads& threads) {
  const auto staging = staging_for(packed);
  if (staging) packed.device->read(packed.blob, staging.get(), packed.descriptor().blob_bytes(), stream);
  QuantizedMatrix matrix =
      read_blob(staging ? staging.get() : packed.blob, packed.descriptor(), *packed.device, threads);
  matrix.normalize();
  return matrix;
}

}  // namespace nybble::impl
