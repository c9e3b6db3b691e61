// nybble as a backend of ggml, for GGML_BACKEND_PATH. It is an accelerator, whose buffers llama.cpp offers weights
// first.
//
// The tables of functions are filled by name, since their order differs between releases.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>

#include "compatibility.hpp"
#include "products.hpp"
#include "weights.hpp"

namespace nybble::ggml {
namespace {

constexpr const char* name = "nybble";
constexpr const char* description = "quantized products on the CPU";

// llama.cpp would give a device in --device whole layers, and then abort. It cuts that list at commas, so it never
// finds this name, and says so.
constexpr const char* device_name = "nybble, which needs no --device";

// ggml takes both weights and results from a device's one type of buffer. Results that lay among packed weights would
// be copied out after every product, so a running backend names a twin of the device, whose buffers are the CPU's.
struct Objects {
  ggml_backend_reg registration;
  ggml_backend_device device;
  ggml_backend_device twin;
  ggml_backend_buffer_type weights;
  Activations activations;
} objects;

Multiplier& multiplier_of(ggml_backend_t backend) { return *static_cast<Multiplier*>(backend->context); }

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  for (const ggml_tensor* node : std::span(graph->nodes, graph->n_nodes)) {
    if (ggml_op_is_empty(node->op) || (node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
    try {
      multiplier_of(backend).multiply(*node);
    } catch (const std::exception& error) {
      GGML_LOG_ERROR("nybble: cannot compute %s: %s\n", node->name, error.what());
      return GGML_STATUS_FAILED;
    }
  }
  return GGML_STATUS_SUCCESS;
}

ggml_backend_t start_backend(ggml_backend_dev_t /*device*/, const char* /*parameters*/) {
  static ggml_guid guid{0x6e, 0x79, 0x62, 0x62, 0x6c, 0x65, 0x41, 0xd3, 0x9a, 0x07, 0x5c, 0xe2, 0x18, 0xb4, 0x3f, 0x61};
  ggml_backend_i functions{};
  functions.get_name = [](ggml_backend_t) { return name; };
  functions.free = [](ggml_backend_t backend) {
    delete &multiplier_of(backend);
    delete backend;
  };
  functions.graph_compute = compute;
  return new ggml_backend{&guid, functions, &objects.twin, new Multiplier(objects.activations)};
}

// llama.cpp multiplies a prompt on a GPU even by the weights that it keeps on the host, unless they lie in our buffer.
bool leaves_weights_to_a_gpu() {
  const bool has_gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) != nullptr ||
                       ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU) != nullptr;
  const char* setting = std::getenv("NYBBLE_BESIDE_GPU");
  if (!has_gpu || (setting != nullptr && std::string_view(setting) == "1")) return false;
  static std::once_flag said;
  std::call_once(said, [] {
    GGML_LOG_WARN("nybble: the backend is not used, so that prompts stay on the GPU; NYBBLE_BESIDE_GPU=1 uses it\n");
  });
  return true;
}

// Weights in another's buffer would have to be packed for every product. Tests ask before there is any buffer.
bool supports(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (ggml_op_is_empty(node->op)) return true;
  if (!can_multiply(*node)) return false;
  const ggml_backend_buffer* buffer = node->src[0]->buffer;
  if (buffer == nullptr) return true;
  // The loader asks with an empty buffer.
  return buffer->buft == &objects.weights && (buffer->size != 0 || !leaves_weights_to_a_gpu());
}

ggml_backend_device make_device() {
  ggml_backend_device_i functions{};
  functions.get_name = [](ggml_backend_dev_t) { return device_name; };
  functions.get_description = [](ggml_backend_dev_t) { return description; };
  functions.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
  functions.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  functions.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    properties->name = device_name;
    properties->description = description;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  functions.init_backend = start_backend;
  functions.get_buffer_type = [](ggml_backend_dev_t device) {
    return device == &objects.twin ? ggml_backend_cpu_buffer_type() : &objects.weights;
  };
  functions.supports_op = supports;
  functions.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return type == &objects.weights || ggml_backend_buft_is_host(type);
  };
  return {functions, &objects.registration, nullptr};
}

ggml_backend_reg make_registration() {
  ggml_backend_reg_i functions{};
  functions.get_name = [](ggml_backend_reg_t) { return name; };
  functions.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  functions.get_device = [](ggml_backend_reg_t, size_t) { return &objects.device; };
  functions.get_proc_address = [](ggml_backend_reg_t, const char* wanted) {
    const ggml_backend_set_n_threads_t set_threads = [](ggml_backend_t backend, int count) {
      multiplier_of(backend).set_threads(count);
    };
    return std::string_view(wanted) == "ggml_backend_set_n_threads" ? reinterpret_cast<void*>(set_threads) : nullptr;
  };
  return {GGML_BACKEND_API_VERSION, functions, nullptr};
}

Activations chosen_activations() {
  const char* setting = std::getenv("NYBBLE_ACTIVATIONS");
  const std::string choice = setting != nullptr ? setting : "";
  if (choice.empty() || choice == "int8") return Activations::int8;  // as ggml's own kernels take them
  if (choice == "int16") return Activations::int16;
  if (choice == "f32") return Activations::f32;
  throw std::invalid_argument("NYBBLE_ACTIVATIONS is '" + choice + "'; it must be int8, int16 or f32");
}

}  // namespace
}  // namespace nybble::ggml

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  using namespace nybble::ggml;
  try {
    require_compatible_ggml();
    objects = {make_registration(), make_device(), make_device(), weights_buffer_type(&objects.device),
               chosen_activations()};
    return &objects.registration;
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("nybble: the backend is not used: %s\n", error.what());
    return nullptr;
  }
}
