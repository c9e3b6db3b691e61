#include "core/packed.hpp"

#include <nybble/packed.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>

#include "core/column_map.hpp"
#include "core/error.hpp"

namespace nybble::impl {
namespace {

template <class Visit>
void for_each_field(Descriptor& descriptor, const Visit& visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  for (Format* f : {&descriptor.original, &descriptor.stored}) {
    each(f->n, f->k, f->group_size, f->groups, f->scale_type, f->signed_codes, f->has_zeros);
    each(f->family, f->float_zeros, f->subscale, f->scale_span, f->scales_divide);
    std::apply(each, f->table);
  }
  each(descriptor.mapped, descriptor.layout_bytes);
}

// FNV-1a, of all but the last word.
int64_t checksum(const SealedDescriptor& sealed, const Device& device) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&hash](int64_t value) { hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3; };
  std::ranges::for_each(std::string_view(NYBBLE_LAYOUTS_HASH), mix);
  std::for_each(sealed.begin(), sealed.end() - 1, mix);
  mix(device.info().backend);
  return static_cast<int64_t>(hash);
}

SealedDescriptor seal(Descriptor descriptor, const Device& device) {
  SealedDescriptor sealed{};
  size_t word = 0;
  for_each_field(descriptor, [&](auto field) { store_unaligned(&sealed.at(word++), 0, field); });
  sealed.at(word) = checksum(sealed, device);
  return sealed;
}

Descriptor unseal(const SealedDescriptor& sealed, const Device& device) {
  require(sealed.back() == checksum(sealed, device),
          "the descriptor is damaged, or comes from another backend than {}'s or another build of nybble; "
          "unpack the matrix where it was packed, and pack it again here",
          device.info().name);
  Descriptor descriptor;
  size_t word = 0;
  for_each_field(descriptor, [&]<class Field>(Field& field) { field = load_unaligned<Field>(&sealed.at(word++)); });
  return descriptor;
}

// The part of the caller's memory that the blob takes.
Memory take_blob(const Memory& room, const Descriptor& descriptor, const Device& device) {
  require(room.base != nullptr, "the blob is null; this matrix needs {} bytes", descriptor.blob_bytes());
  require(room.bytes >= descriptor.blob_bytes(), "the blob has {} bytes; this matrix needs {}", room.bytes,
          descriptor.blob_bytes());
  const uintptr_t start = memory_view(room, device.addressing()).position();
  require(start % NYBBLE_BLOB_ALIGNMENT == 0, "the blob starts at {:#x}; it must be aligned to {} bytes", start,
          NYBBLE_BLOB_ALIGNMENT);
  return {room.base, room.offset, descriptor.blob_bytes()};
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

// Host memory that stands in for a blob which the host cannot address; none for one that it can.
HostBytes staging_for(const PackedMatrix& packed) {
  return HostBytes(packed.device->info().backend == NYBBLE_CPU ? 0 : packed.descriptor.blob_bytes());
}

std::byte* host_blob(const PackedMatrix& packed, HostBytes& staging) {
  return staging.empty() ? packed.blob.data() : reinterpret_cast<std::byte*>(staging.data());
}

}  // namespace

Descriptor describe(const QuantizedMatrix& matrix, const Device& device) {
  const Format stored = stored_format(matrix);
  return {.original = matrix.format,
          .stored = stored,
          .mapped = !matrix.group_index.empty(),
          .layout_bytes = device.layout_bytes(stored)};
}

PackedMatrix pack(const QuantizedMatrix& matrix, const std::shared_ptr<const Device>& device, const Memory& memory,
                  void* stream, const Threads& threads) {
  const Descriptor descriptor = describe(matrix, *device);
  PackedMatrix packed{.device = device, .descriptor = descriptor, .sealed = seal(descriptor, *device), .blob = {}};
  if (memory.base == nullptr && memory.bytes == 0) {
    packed.owned_blob.reset(device->allocate(descriptor.blob_bytes()), [device](void* blob) { device->free(blob); });
    packed.blob = {packed.owned_blob.get(), 0, descriptor.blob_bytes()};
  } else {
    packed.blob = take_blob(memory, descriptor, *device);
  }
  packed.prepared = device->prepare(packed);
  HostBytes staging = staging_for(packed);
  write_blob(matrix, descriptor, *device, host_blob(packed, staging), threads);
  if (!staging.empty()) device->write(packed.blob, staging.data(), stream);
  return packed;
}

PackedMatrix attach(const std::shared_ptr<const Device>& device, std::span<const std::byte> sealed_descriptor,
                    const Memory& blob) {
  require(sealed_descriptor.size() == sizeof(SealedDescriptor), "the descriptor has {} bytes; it must have {}",
          sealed_descriptor.size(), sizeof(SealedDescriptor));
  const auto sealed = load_unaligned<SealedDescriptor>(sealed_descriptor.data());
  const Descriptor descriptor = unseal(sealed, *device);
  PackedMatrix packed{
      .device = device, .descriptor = descriptor, .sealed = sealed, .blob = take_blob(blob, descriptor, *device)};
  packed.prepared = device->prepare(packed);
  return packed;
}

PackedMatrix force(PackedMatrix packed, const std::string& plan) {
  packed.forced = parse_forced_plan(plan, packed.device->kernel_names());
  packed.prepared = packed.device->prepare(packed);
  return packed;
}

QuantizedMatrix unpack(const PackedMatrix& packed, void* stream, const Threads& threads) {
  HostBytes staging = staging_for(packed);
  if (!staging.empty()) packed.device->read(packed.blob, staging.data(), stream);
  QuantizedMatrix matrix = read_blob(host_blob(packed, staging), packed.descriptor, *packed.device, threads);
  matrix.normalize();
  return matrix;
}

}  // namespace nybble::impl
