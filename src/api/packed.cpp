#include <vector>

#include "api/boundary.hpp"

using namespace nybble::impl;

namespace {

std::vector<const QuantizedMatrix*> read_experts(const nybble_matrix* const* experts, size_t count) {
  require(count >= 1 && count <= max_experts, "there are {} experts; there must be from 1 to {}", count, max_experts);
  std::vector<const QuantizedMatrix*> matrices(count);
  for (size_t i = 0; i < count; ++i) matrices[i] = not_null("the matrix", not_null("the list of experts", experts)[i]);
  return matrices;
}

Gate read_gate(const nybble_pack_options& options) {
  return options.gate != nullptr ? make_gate(read_struct("the gate", options.gate)) : Gate{};
}

}  // namespace

nybble_status nybble_packed_bytes(const nybble_matrix* matrix, const nybble_device* device,
                                  const nybble_pack_options* options, size_t* bytes) {
  return nybble_packed_experts_bytes(&matrix, 1, device, options, bytes);
}

nybble_status nybble_packed_experts_bytes(const nybble_matrix* const* experts, size_t count,
                                          const nybble_device* device, const nybble_pack_options* options,
                                          size_t* bytes) {
  return guarded([&] {
    const Gate gate = read_gate(options_or_defaults(options));
    *not_null("bytes", bytes) = describe(read_experts(experts, count), gate, *device_of(device)).blob_bytes();
  });
}

nybble_status nybble_pack(const nybble_matrix* matrix, const nybble_device* device, const nybble_pack_options* options,
                          nybble_packed** packed) {
  return nybble_pack_experts(&matrix, 1, device, options, packed);
}

nybble_status nybble_pack_experts(const nybble_matrix* const* experts, size_t count, const nybble_device* device,
                                  const nybble_pack_options* options, nybble_packed** packed) {
  return create(packed, [&] {
    const auto given = options_or_defaults(options);
    return pack(read_experts(experts, count), read_gate(given), device_of(device),
                {given.blob, given.blob_offset, given.blob_bytes}, given.stream, read_threads(given.threads));
  });
}

nybble_status nybble_packed_expert(const nybble_packed* stack, int64_t expert, nybble_packed** packed) {
  return create(packed, [&] { return expert_of(matrix_of(stack), expert); });
}

void nybble_packed_free(nybble_packed* packed) { delete packed; }

nybble_status nybble_packed_describe(const nybble_packed* packed, nybble_packed_info* info) {
  return guarded([&] {
    const PackedMatrix& matrix = matrix_of(packed);
    write_struct("info", info,
                 {.struct_size = sizeof(nybble_packed_info),
                  .n = matrix.descriptor.original.n,
                  .k = matrix.descriptor.original.k,
                  .device = &packed->device,
                  .blob = matrix.blob.base,
                  .blob_bytes = matrix.blob.bytes,
                  .blob_offset = matrix.blob.offset,
                  .descriptor = matrix.sealed.data(),
                  .descriptor_bytes = sizeof matrix.sealed,
                  .outputs = matrix.descriptor.outputs(),
                  .experts = matrix.descriptor.experts,
                  .has_group_index = matrix.descriptor.mapped,
                  .padding = 0,
                  .has_activation = matrix.descriptor.gate.exists()});
  });
}

nybble_status nybble_attach(const nybble_device* device, const void* descriptor, size_t descriptor_bytes, void* blob,
                            size_t blob_bytes, size_t blob_offset, nybble_packed** packed) {
  return create(packed, [&] {
    return attach(device_of(device),
                  {static_cast<const std::byte*>(not_null("the descriptor", descriptor)), descriptor_bytes},
                  {blob, blob_offset, blob_bytes});
  });
}

nybble_status nybble_unpack(const nybble_packed* packed, void* stream, const nybble_threads* threads,
                            nybble_matrix** matrix) {
  return create(matrix, [&] { return unpack(lone_matrix_of(packed), stream, read_threads(threads)); });
}

nybble_status nybble_packed_dequantize(const nybble_packed* packed, const nybble_view* weights, void* stream,
                                       const nybble_threads* threads) {
  return guarded([&] {
    const PackedMatrix& matrix = lone_matrix_of(packed);
    const Addressing addressing = matrix.device->addressing();
    const View view = read_view("the weights' view", weights, Types::kernel, addressing);
    require_shape("the weights' view", view, matrix.descriptor.original.n, matrix.descriptor.original.k);
    require_writable("the weights' view", view);
    require(!overlap(memory_view(matrix.blob, addressing), view),
            "the weights' view overlaps the packed matrix; they must share no memory");
    matrix.device->dequantize(matrix, view, stream, read_threads(threads));
  });
}
