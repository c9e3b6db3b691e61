#include "core/packed.hpp"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>
#include <utility>

#include "core/column_map.hpp"
#include "core/error.hpp"
#include "core/slice.hpp"

namespace nybble::impl {
namespace {

template <class Visit>
void for_each_field(Descriptor& descriptor, const Visit& visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  for (Format* f : {&descriptor.original, &descriptor.stored}) {
    each(f->n, f->k, f->group_size, f->groups, f->scale_type, f->signed_codes, f->has_zeros);
    each(f->family, f->float_zeros, f->subscale, f->scale_span, f->scales_divide, f->code_bits);
    std::apply(each, f->table);
  }
  each(descriptor.mapped, descriptor.layout_bytes, descriptor.experts, descriptor.close_scales);
  each(descriptor.gate.rows, descriptor.gate.limit, descriptor.gate.up_offset, descriptor.gate.floor,
       descriptor.gate.squares);
  std::apply(each, descriptor.gate.slope);
}

// FNV-1a, of all but the last word. The shift carries a word's high bits down, as multiplying does not.
int64_t checksum(const SealedDescriptor& sealed, const Device& device) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&hash](int64_t value) {
    hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3;
    hash ^= hash >> 32;
  };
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

// An expert's is that of the matrix alone, which it becomes when it is taken from its stack.
Stamp stamp_of(Descriptor descriptor, const Device& device) {
  descriptor.experts = 1;
  const bool close_scales = std::exchange(descriptor.close_scales, false);
  const auto hash = static_cast<Stamp>(seal(descriptor, device).back());
  return hash << 1 | (close_scales ? close_scales_bit : 0);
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

void write_blob(const QuantizedMatrix& matrix, const Descriptor& descriptor, const Device& device, BlobWriter& blob,
                const Threads& threads) {
  if (!descriptor.mapped) return device.lay_out(matrix, blob, threads);
  const ColumnMap map = map_columns(matrix, descriptor.stored);
  device.lay_out(to_stored_order(matrix, descriptor.stored, map, threads), blob, threads);
  blob.append(std::as_bytes(std::span(map.inputs)));
  blob.append(std::as_bytes(std::span(map.groups)));
}

void write_stamp(const PackedMatrix& packed, BlobWriter& blob) {
  const Descriptor& descriptor = packed.descriptor;
  const size_t bytes = descriptor.matrix_bytes() - descriptor.contents_bytes();
  std::byte* ending = blob.next(bytes);
  std::fill_n(ending, bytes, std::byte{});
  store_unaligned(ending + (descriptor.stamp_offset() - descriptor.contents_bytes()), 0, packed.stamp);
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

BlobWriter writer_for(const PackedMatrix& packed, void* stream) {
  if (packed.device->is_host()) return BlobWriter(packed.blob.data());
  return BlobWriter([&packed, stream](size_t offset, std::span<const uint8_t> bytes) {
    packed.device->write({packed.blob.base, packed.blob.offset + offset, bytes.size()}, bytes.data(), stream);
  });
}

}  // namespace

Descriptor describe(std::span<const QuantizedMatrix* const> experts, const Gate& gate, const Device& device) {
  const Format common = stacked_format(experts);
  const Format stored = stored_format(experts, common);
  require(!gate.has_gate_rows() || stored.n % 2 == 0, "the matrix has {} rows; with a gate it must have an even number",
          stored.n);
  return {.original = common,
          .stored = stored,
          .mapped = needs_column_map(experts),
          .layout_bytes = device.layout_bytes(stored),
          .experts = std::ssize(experts),
          .gate = gate};
}

PackedMatrix pack(std::span<const QuantizedMatrix* const> experts, const Gate& gate,
                  const std::shared_ptr<const Device>& device, const Memory& memory, void* stream,
                  const Threads& threads) {
  Descriptor descriptor = describe(experts, gate, *device);
  descriptor.close_scales = std::ranges::all_of(experts, [&](auto* one) { return device->has_close_scales(*one); });
  PackedMatrix packed{.device = device,
                      .descriptor = descriptor,
                      .sealed = seal(descriptor, *device),
                      .stamp = stamp_of(descriptor, *device),
                      .blob = {}};
  if (memory.base == nullptr && memory.bytes == 0) {
    packed.owned_blob.reset(device->allocate(descriptor.blob_bytes()), [device](void* blob) { device->free(blob); });
    packed.blob = {packed.owned_blob.get(), 0, descriptor.blob_bytes()};
  } else {
    packed.blob = take_blob(memory, descriptor, *device);
  }
  packed.prepared = device->prepare(packed);
  BlobWriter blob = writer_for(packed, stream);
  for (int64_t expert = 0; expert < descriptor.experts; ++expert) {
    const size_t gap = expert == 0 ? 0 : descriptor.expert_pitch() - descriptor.matrix_bytes();
    std::fill_n(blob.next(gap), gap, std::byte{});
    std::optional<QuantizedMatrix> changed = widen(*experts[expert], descriptor.original, threads);
    const auto matrix = [&]() -> const QuantizedMatrix& { return changed ? *changed : *experts[expert]; };
    if (gate.rows == GateRows::halves) changed = transpose_rows(matrix(), descriptor.outputs(), threads);
    write_blob(matrix(), descriptor, *device, blob, threads);
    write_stamp(packed, blob);
  }
  blob.flush();
  return packed;
}

PackedMatrix attach(const std::shared_ptr<const Device>& device, std::span<const std::byte> sealed_descriptor,
                    const Memory& blob) {
  require(sealed_descriptor.size() == sizeof(SealedDescriptor), "the descriptor has {} bytes; it must have {}",
          sealed_descriptor.size(), sizeof(SealedDescriptor));
  const auto sealed = load_unaligned<SealedDescriptor>(sealed_descriptor.data());
  const Descriptor descriptor = unseal(sealed, *device);
  PackedMatrix packed{.device = device,
                      .descriptor = descriptor,
                      .sealed = sealed,
                      .stamp = stamp_of(descriptor, *device),
                      .blob = take_blob(blob, descriptor, *device)};
  require(blob.bytes == descriptor.blob_bytes(),
          "the blob has {} bytes, and its descriptor says {}; they do not belong together", blob.bytes,
          descriptor.blob_bytes());
  packed.prepared = device->prepare(packed);
  return packed;
}

void require_stamp(const PackedMatrix& packed, const std::byte* blob) {
  require(stamp_fits(load_unaligned<Stamp>(blob + packed.descriptor.stamp_offset()), packed.stamp),
          "the blob does not hold a matrix of this descriptor's shape and format; attach it with its own descriptor");
}

PackedMatrix expert_of(PackedMatrix stack, int64_t expert) {
  Descriptor& descriptor = stack.descriptor;
  require(expert >= 0 && expert < descriptor.experts, "there is no expert {} in a stack of {}", expert,
          descriptor.experts);
  descriptor.experts = 1;
  stack.sealed = seal(descriptor, *stack.device);
  stack.blob = {stack.blob.base, stack.blob.offset + expert * descriptor.expert_pitch(), descriptor.blob_bytes()};
  stack.prepared = stack.device->prepare(stack);
  return stack;
}

PackedMatrix force(PackedMatrix packed, const std::string& plan) {
  packed.forced = parse_forced_plan(plan, packed.device->kernel_names());
  packed.prepared = packed.device->prepare(packed);
  return packed;
}

QuantizedMatrix unpack(const PackedMatrix& packed, void* stream, const Threads& threads) {
  HostBytes copy(packed.device->is_host() ? 0 : packed.blob.bytes);
  if (!copy.empty()) packed.device->read(packed.blob, copy.data(), stream);
  const auto* blob = copy.empty() ? packed.data() : reinterpret_cast<const std::byte*>(copy.data());
  require_stamp(packed, blob);
  QuantizedMatrix matrix = read_blob(blob, packed.descriptor, *packed.device, threads);
  matrix.normalize();
  if (packed.descriptor.gate.rows != GateRows::halves) return matrix;
  return transpose_rows(matrix, 2, threads);
}

}  // namespace nybble::impl
