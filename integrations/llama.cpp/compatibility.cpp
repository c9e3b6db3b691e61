#include "compatibility.hpp"

#include <ggml-backend-impl.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace nybble::ggml {
namespace {

// With room for a ggml whose own is larger to read on.
template <class Struct>
struct Padded {
  Struct object;
  std::byte room[sizeof(Struct)];
};

// ggml has added to its tables of functions without a new version. Each table is followed by a pointer, which ggml
// finds only if it agrees on the table's size.
bool has_the_same_tables() {
  Padded<ggml_backend_reg> registration{};
  Padded<ggml_backend_device> device{};
  Padded<ggml_backend> backend{};
  Padded<ggml_backend_buffer_type> type{};
  Padded<ggml_backend_buffer> buffer{};
  device.object.reg = &registration.object;
  backend.object.device = type.object.device = &device.object;
  buffer.object.buft = &type.object;
  return ggml_backend_dev_backend_reg(&device.object) == &registration.object &&
         ggml_backend_get_device(&backend.object) == &device.object &&
         ggml_backend_buft_get_device(&type.object) == &device.object &&
         ggml_backend_buffer_get_type(&buffer.object) == &type.object;
}

// The same goes for a tensor, whose name is near its end, and for the numbers of the operations.
bool has_the_same_tensors() {
  const ggml_tensor tensor{};
  const auto is_named = [](ggml_op op, std::string_view name) { return ggml_op_name(op) == name; };
  return ggml_get_name(&tensor) == tensor.name && is_named(GGML_OP_MUL_MAT, "MUL_MAT") &&
         is_named(GGML_OP_MUL_MAT_ID, "MUL_MAT_ID") && is_named(GGML_OP_TRANSPOSE, "TRANSPOSE");
}

// With OpenMP, ggml and nybble take turns on one team of threads. Without it, ggml's own keep spinning between its
// turns.
bool uses_openmp() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) return false;
  ggml_backend_reg_t registration = ggml_backend_dev_backend_reg(cpu);
  const auto features = reinterpret_cast<ggml_backend_get_features_t>(
      ggml_backend_reg_get_proc_address(registration, "ggml_backend_get_features"));
  for (const ggml_backend_feature* feature = features(registration); feature->name != nullptr; ++feature) {
    if (std::string_view(feature->name) == "OPENMP") return true;
  }
  return false;
}

}  // namespace

void require_compatible_ggml() {
  const std::string remedy = "; build it again, with NYBBLE_GGML_SOURCE naming this program's source";
  const std::string version = ggml_version();
  if (version != NYBBLE_GGML_VERSION) {
    throw std::runtime_error("it was built for ggml " NYBBLE_GGML_VERSION ", and this is " + version + remedy);
  }
  if (!has_the_same_tables() || !has_the_same_tensors()) {
    throw std::runtime_error("it was built for another revision of ggml " + version + remedy);
  }
  if (!uses_openmp()) {
    throw std::runtime_error(
        "this ggml has no CPU backend with OpenMP, so their threads would compete; build ggml with GGML_OPENMP=ON");
  }
}

}  // namespace nybble::ggml
