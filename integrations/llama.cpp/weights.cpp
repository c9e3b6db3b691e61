// A tensor that can be packed is kept only in that form: its range of the buffer is never touched, and so takes no
// pages. Any other, such as an adapter's, is handed to a CPU buffer over the same memory. ggml would otherwise copy it
// out for every use.
#include "weights.hpp"

#include <ggml-backend-impl.h>
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <optional>
#include <vector>

#include "blocks.hpp"

namespace nybble::ggml {
namespace {

constexpr int64_t max_matrices = 1024;  // in a stack
constexpr size_t tensor_alignment = 64;

using Slot = std::optional<PackedMatrix>;  // empty until the tensor is written

struct Storage {
  void* memory;
  ggml_backend_buffer_t as_host;
  std::deque<Slot> slots = {};  // which the tensors' `extra` point to
};

Storage& storage_of(ggml_backend_buffer_t buffer) { return *static_cast<Storage*>(buffer->context); }
Slot* slot_of(const ggml_tensor& tensor) { return static_cast<Slot*>(tensor.extra); }
const ggml_tensor& whole_of(const ggml_tensor& tensor) {
  return tensor.view_src != nullptr ? *tensor.view_src : tensor;
}
std::byte* data_of(const ggml_tensor& tensor) { return static_cast<std::byte*>(tensor.data); }

PackedMatrix pack_blocks(const ggml_tensor& tensor, const std::byte* blocks, const Threads& threads) {
  std::vector<QuantizedMatrix> matrices;
  for (int64_t i = 0; i < tensor.ne[2] * tensor.ne[3]; ++i) {
    matrices.push_back(read_blocks(tensor, blocks + i * tensor.nb[2], threads));
  }
  return pack_experts(matrices, Device("cpu"), {.threads = threads});
}

std::vector<std::byte> unpack_blocks(const ggml_tensor& tensor) {
  const Slot& slot = *slot_of(tensor);
  if (!slot) return {data_of(tensor), data_of(tensor) + ggml_nbytes(&tensor)};
  std::vector<std::byte> blocks(ggml_nbytes(&tensor));
  for (int64_t i = 0; i < slot->experts(); ++i) {
    write_blocks(slot->expert(i).unpack(), tensor.type, &blocks[i * tensor.nb[2]]);
  }
  return blocks;
}

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  tensor->extra = can_pack(*tensor) ? &storage_of(buffer).slots.emplace_back() : nullptr;
  if (slot_of(whole_of(*tensor)) == nullptr) tensor->buffer = storage_of(buffer).as_host;
  return GGML_STATUS_SUCCESS;
}

// It has no status to return. An exception reaches llama.cpp's loader, which reports it.
void set_tensor(ggml_backend_buffer_t /*buffer*/, ggml_tensor* tensor, const void* data, size_t offset, size_t bytes) {
  const ggml_tensor& whole = whole_of(*tensor);
  Slot* slot = slot_of(whole);
  if (bytes == ggml_nbytes(&whole)) {
    *slot = pack_blocks(whole, static_cast<const std::byte*>(data), {});
  } else {
    std::vector<std::byte> blocks = unpack_blocks(whole);
    std::memcpy(&blocks[tensor->view_offs + offset], data, bytes);
    *slot = pack_blocks(whole, blocks.data(), {});
  }
}

void get_tensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data, size_t offset, size_t bytes) {
  std::memcpy(data, &unpack_blocks(whole_of(*tensor))[tensor->view_offs + offset], bytes);
}

void memset_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, uint8_t value, size_t offset, size_t bytes) {
  set_tensor(buffer, tensor, std::vector(bytes, value).data(), offset, bytes);
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
  std::memset(storage_of(buffer).memory, value, buffer->size);
  for (Slot& slot : storage_of(buffer).slots) slot.reset();
}

void free_buffer(ggml_backend_buffer_t buffer) {
  ggml_backend_buffer_free(storage_of(buffer).as_host);
  munmap(storage_of(buffer).memory, buffer->size);
  delete &storage_of(buffer);
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  ggml_backend_buffer_i functions{};
  functions.free_buffer = free_buffer;
  functions.get_base = [](ggml_backend_buffer_t buffer) { return storage_of(buffer).memory; };
  functions.init_tensor = init_tensor;
  functions.memset_tensor = memset_tensor;
  functions.set_tensor = set_tensor;
  functions.get_tensor = get_tensor;
  functions.clear = clear;
  functions.reset = [](ggml_backend_buffer_t buffer) { storage_of(buffer).slots.clear(); };
  return ggml_backend_buffer_init(type, functions, new Storage{memory, ggml_backend_cpu_buffer_from_ptr(memory, bytes)},
                                  bytes);
}

}  // namespace

// It does not claim to be host memory, so that ggml never reads a packed tensor where it seems to lie.
ggml_backend_buffer_type weights_buffer_type(ggml_backend_dev_t device) {
  ggml_backend_buffer_type type{};
  type.iface.get_name = [](ggml_backend_buffer_type_t) { return "nybble"; };
  type.iface.alloc_buffer = alloc_buffer;
  type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return tensor_alignment; };
  type.device = device;
  return type;
}

bool can_pack(const ggml_tensor& tensor) {
  return is_taken(tensor.type) && tensor.op == GGML_OP_NONE && tensor.view_src == nullptr && !ggml_is_empty(&tensor) &&
         ggml_is_contiguous(&tensor) && tensor.ne[2] * tensor.ne[3] <= max_matrices;
}

PackedMatrix packed_weights(const ggml_tensor& tensor, const Threads& threads) {
  const bool is_ours = tensor.buffer != nullptr && tensor.buffer->iface.init_tensor == init_tensor;
  const Slot loaded = is_ours ? *slot_of(tensor) : std::nullopt;
  return loaded ? *loaded : pack_blocks(tensor, data_of(tensor), threads);
}

}  // namespace nybble::ggml
