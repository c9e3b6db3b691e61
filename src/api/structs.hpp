// How the C API's structs grow. A caller's struct may be an earlier release's, and so shorter than the library's: the
// fields that it lacks are read as their defaults, and are not written.
//
// A new field must start at or past the struct's last released size, since a caller leaves its padding unset.
#pragma once

#include <nybble/nybble.h>

#include <cstring>

#include "core/error.hpp"

namespace nybble::impl {

template <class Struct>
struct History {
  Struct defaults;
  size_t first_size;  // in the first release that had the struct
};

constexpr History<nybble_view> history(const nybble_view*) { return {NYBBLE_VIEW_INIT, 56}; }
constexpr History<nybble_threads> history(const nybble_threads*) { return {NYBBLE_THREADS_INIT, 32}; }
constexpr History<nybble_device_info> history(const nybble_device_info*) { return {NYBBLE_DEVICE_INFO_INIT, 40}; }
constexpr History<nybble_entry> history(const nybble_entry*) { return {NYBBLE_ENTRY_INIT, 88}; }
constexpr History<nybble_checkpoint_info> history(const nybble_checkpoint_info*) {
  return {NYBBLE_CHECKPOINT_INFO_INIT, 40};
}
constexpr History<nybble_arrays> history(const nybble_arrays*) { return {NYBBLE_ARRAYS_INIT, 152}; }
constexpr History<nybble_quantize_options> history(const nybble_quantize_options*) {
  return {NYBBLE_QUANTIZE_OPTIONS_INIT, 32};
}
constexpr History<nybble_gate> history(const nybble_gate*) { return {NYBBLE_GATE_INIT, 24}; }
constexpr History<nybble_pack_options> history(const nybble_pack_options*) { return {NYBBLE_PACK_OPTIONS_INIT, 56}; }
constexpr History<nybble_packed_info> history(const nybble_packed_info*) { return {NYBBLE_PACKED_INFO_INIT, 96}; }
constexpr History<nybble_matmul_options> history(const nybble_matmul_options*) {
  return {NYBBLE_MATMUL_OPTIONS_INIT, 88};
}
constexpr History<nybble_norm_options> history(const nybble_norm_options*) { return {NYBBLE_NORM_OPTIONS_INIT, 48}; }
constexpr History<nybble_routing> history(const nybble_routing*) { return {NYBBLE_ROUTING_INIT, 56}; }
constexpr History<nybble_expert_layer> history(const nybble_expert_layer*) { return {NYBBLE_EXPERT_LAYER_INIT, 40}; }

// Only the first word is touched until the size is known.
template <class Struct>
size_t size_of_given(const char* name, const Struct* given) {
  require(given != nullptr, "{} is null", name);
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  require(size >= history(given).first_size && size <= sizeof(Struct) && size % alignof(Struct) == 0,
          "{} has a struct_size of {}; this library's is {}. Start from the struct's NYBBLE_*_INIT, with headers no "
          "newer than the library",
          name, size, sizeof(Struct));
  return size;
}

template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  Struct whole = history(given).defaults;
  std::memcpy(&whole, given, size_of_given(name, given));
  return whole;
}

template <class Options>
Options options_or_defaults(const Options* given) {
  return given != nullptr ? read_struct("options", given) : history(given).defaults;
}

template <class Struct>
void write_struct(const char* name, Struct* given, Struct whole) {
  whole.struct_size = size_of_given(name, given);
  std::memcpy(given, &whole, whole.struct_size);
}

}  // namespace nybble::impl
