// What every C entry point does: read the caller's structs, and let no exception out.
#pragma once

#include <nybble/nybble.h>

#include <memory>

#include "api/structs.hpp"
#include "core/error.hpp"
#include "core/packed.hpp"

struct nybble_matrix : nybble::impl::QuantizedMatrix {};

struct nybble_device {
  std::shared_ptr<const nybble::impl::Device> device;
};

struct nybble_packed {
  explicit nybble_packed(nybble::impl::PackedMatrix packed) : matrix(std::move(packed)), device{matrix.device} {}

  nybble::impl::PackedMatrix matrix;
  nybble_device device;  // lent out by nybble_packed_describe
};

namespace nybble::impl {

// Records the exception in flight for nybble_last_error.
nybble_status report_exception() noexcept;

template <class Body>
nybble_status guarded(const Body& body) noexcept {
  try {
    body();
    return NYBBLE_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class Pointee>
Pointee* not_null(const char* name, Pointee* pointer) {
  require(pointer != nullptr, "{} is null", name);
  return pointer;
}

// Hands the caller a new object, unless there is nowhere to put it or `make` throws.
template <class Handle, class Make>
nybble_status create(Handle** result, const Make& make) noexcept {
  return guarded([&] {
    not_null("the pointer for the result", result);
    *result = new Handle{make()};
  });
}

inline const std::shared_ptr<const Device>& device_of(const nybble_device* handle) {
  return not_null("the device", handle)->device;
}

inline const PackedMatrix& matrix_of(const nybble_packed* handle) {
  return not_null("the packed matrix", handle)->matrix;
}

inline const PackedMatrix& lone_matrix_of(const nybble_packed* handle) {
  const PackedMatrix& matrix = matrix_of(handle);
  require(matrix.descriptor.experts == 1,
          "the packed matrix is a stack of {} experts; take one of them, or route to them", matrix.descriptor.experts);
  return matrix;
}

inline View read_view(const char* name, const nybble_view* view, Types accepted = Types::kernel,
                      Addressing addressing = Addressing::pointers) {
  return make_view(name, read_struct(name, view), accepted, addressing);
}

inline Threads read_threads(const nybble_threads* threads) {
  if (threads == nullptr) return {};
  const nybble_threads given = read_struct("threads", threads);
  require(given.count >= 0, "the thread count is {}; it must be positive, or 0 for the default", given.count);
  return {given.parallel_for, given.context, given.count};
}

inline MatmulOptions read_options(const nybble_matmul_options& given) {
  require(given.scratch != nullptr || given.scratch_bytes == 0, "scratch_bytes is {} but the scratch is null",
          given.scratch_bytes);
  require(given.activations >= NYBBLE_ACTIVATIONS_INT16 && given.activations <= NYBBLE_ACTIVATIONS_FP8,
          "activations is {}; use NYBBLE_ACTIVATIONS_INT16, _INT8, _F32 or _FP8", given.activations);
  return {.stream = given.stream,
          .scratch = {given.scratch, given.scratch_offset, given.scratch_bytes},
          .batch_invariant = given.batch_invariant,
          .overlap_launches = given.overlap_launches,
          .threads = read_threads(given.threads),
          .activations = static_cast<Activations>(given.activations),
          .blob_unchanged = given.blob_unchanged};
}

}  // namespace nybble::impl
