// nybble._core: the C++ API with plain numbers for addresses. It knows nothing of NumPy or torch, so one build serves
// every version of both. The Python package checks each address and keeps its memory alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <nybble/nybble.hpp>

#include <bit>

namespace nybble::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Every product makes several of these, and a tuple costs the least. _core.pyi names their fields.
using PyView = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>;
using PyMemory = std::tuple<uintptr_t, size_t>;
using OptionalView = std::optional<PyView>;

template <class Value = void>
Value* pointer(uintptr_t address) {
  return reinterpret_cast<Value*>(address);
}

View view_of(const OptionalView& view) {
  if (!view) return {};
  const auto [address, dtype, rows, columns, row_stride] = *view;
  return {pointer(address), static_cast<DType>(dtype), rows, columns, row_stride};
}

Memory memory_of(const PyMemory& memory) { return {pointer(std::get<0>(memory)), std::get<1>(memory)}; }

// Names in a file need not be UTF-8.
nb::str text_of(const std::string& bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

PyObject* exception_for(nybble_status status) {
  switch (status) {
    case NYBBLE_INVALID_ARGUMENT:
    case NYBBLE_BAD_FILE: return PyExc_ValueError;
    case NYBBLE_UNSUPPORTED: return PyExc_NotImplementedError;
    case NYBBLE_NOT_FOUND: return PyExc_LookupError;
    case NYBBLE_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(exception_for(error.status()), text_of(error.what()).ptr());
  }
}

// A pointer or an enumerator, which Python sees as a number.
template <class Struct, class Field>
void define_number(nb::class_<Struct>& type, const char* name, Field Struct::*field) {
  using Number = std::conditional_t<std::is_pointer_v<Field>, uintptr_t, int>;
  type.def_prop_rw(
      name, [field](const Struct& of) { return std::bit_cast<Number>(of.*field); },
      [field](Struct& of, Number value) { of.*field = std::bit_cast<Field>(value); });
}

void bind_arrays(nb::module_& module) {
  nb::class_<Arrays> arrays(module, "Arrays");
  arrays.def(nb::init())
      .def_rw("n", &Arrays::n)
      .def_rw("k", &Arrays::k)
      .def_rw("group_size", &Arrays::group_size)
      .def_rw("groups", &Arrays::groups)
      .def_rw("signed_codes", &Arrays::signed_codes)
      .def_rw("scale_span", &Arrays::scale_span)
      .def_rw("scales_divide", &Arrays::scales_divide)
      .def_rw("code_bits", &Arrays::code_bits)
      .def_rw("float_codes", &Arrays::float_codes);
  define_number(arrays, "scale_type", &Arrays::scale_type);
  define_number(arrays, "subscale_type", &Arrays::subscale_type);
  define_number(arrays, "codes", &Arrays::codes);
  define_number(arrays, "scales", &Arrays::scales);
  define_number(arrays, "zeros", &Arrays::zeros);
  define_number(arrays, "float_zeros", &Arrays::float_zeros);
  define_number(arrays, "offsets", &Arrays::offsets);
  define_number(arrays, "table", &Arrays::table);
  define_number(arrays, "group_index", &Arrays::group_index);
  define_number(arrays, "subscales", &Arrays::subscales);
  define_number(arrays, "suboffsets", &Arrays::suboffsets);
}

void bind_matrix(nb::module_& module) {
  nb::class_<QuantizedMatrix>(module, "Matrix")
      .def(nb::init<const Arrays&>(), WithoutGil())
      .def("arrays", &QuantizedMatrix::arrays)
      .def("wide_arrays", &QuantizedMatrix::wide_arrays)
      .def(
          "dequantize", [](const QuantizedMatrix& matrix, const PyView& to) { matrix.dequantize(view_of(to)); },
          WithoutGil())
      .def("slice_n", &QuantizedMatrix::slice_n, WithoutGil())
      .def("slice_k", &QuantizedMatrix::slice_k, WithoutGil());
  module.def("join", join, WithoutGil());
  module.def(
      "quantize",
      [](const PyView& weights, int64_t group_size, int scale_type, bool zero_points, bool search_scales,
         const PyView& importance, int code_bits) {
        return quantize(view_of(weights), {group_size,
                                           static_cast<DType>(scale_type),
                                           zero_points,
                                           search_scales,
                                           {},
                                           view_of(importance),
                                           code_bits});
      },
      WithoutGil());
}

void bind_entry(nb::module_& module) {
  nb::class_<Entry> entry(module, "Entry");
  entry.def_prop_ro("name", [](const Entry& of) { return text_of(of.name); })
      .def_prop_ro("format", [](const Entry& of) { return text_of(of.format); })
      .def_prop_ro("problem", [](const Entry& of) { return text_of(of.problem); })
      .def_ro("shape", &Entry::shape)
      .def_ro("group_size", &Entry::group_size)
      .def_ro("bytes", &Entry::bytes)
      .def_ro("has_bias", &Entry::has_bias);
  define_number(entry, "kind", &Entry::kind);
  define_number(entry, "data", &Entry::data);
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), WithoutGil())
      .def("info",
           [](const Checkpoint& file) {
             const CheckpointInfo info = file.info();
             return std::tuple(info.writer, info.problem, info.warnings);
           })
      .def("entries", &Checkpoint::entries)
      .def("find", [](const Checkpoint& file, const std::string& name) { return file.find(name); })
      .def(
          "layer", [](const Checkpoint& file, const std::string& name) { return file.layer(name); }, WithoutGil())
      .def(
          "expert",
          [](const Checkpoint& file, const std::string& name, int64_t index) { return file.expert(name, index); },
          WithoutGil())
      .def("bias", &Checkpoint::bias, WithoutGil())
      .def(
          "importance", [](const Checkpoint& file, const std::string& name) { return file.importance(name); },
          WithoutGil())
      .def("warning", &Checkpoint::warning, WithoutGil())
      .def(
          "read_tensor",
          [](const Checkpoint& file, const std::string& name, const PyView& to) {
            file.read_tensor(name, view_of(to));
          },
          WithoutGil());
}

void bind_gate(nb::module_& module) {
  nb::class_<Gate>(module, "Gate")
      .def(
          "__init__",
          [](Gate* gate, int rows, int activation, float limit, float sharpness) {
            new (gate) Gate{static_cast<GateRows>(rows), static_cast<GateActivation>(activation), limit, sharpness};
          },
          "rows"_a, "activation"_a, "limit"_a, "sharpness"_a);
}

void bind_packing(nb::module_& module) {
  nb::class_<Device>(module, "Device").def(nb::init<const std::string&>(), WithoutGil());
  nb::class_<PackedMatrix>(module, "Packed")
      .def_prop_ro("experts", &PackedMatrix::experts)
      .def_prop_ro("n", &PackedMatrix::n)
      .def_prop_ro("k", &PackedMatrix::k)
      .def_prop_ro("outputs", &PackedMatrix::outputs)
      .def_prop_ro("has_activation", &PackedMatrix::has_activation)
      .def("descriptor", [](const PackedMatrix& w) { return nb::bytes(w.descriptor().data(), w.descriptor().size()); })
      .def("expert", &PackedMatrix::expert)
      .def(
          "unpack", [](const PackedMatrix& w, uintptr_t stream) { return w.unpack(pointer(stream)); }, WithoutGil())
      .def(
          "dequantize",
          [](const PackedMatrix& w, const PyView& to, uintptr_t stream) { w.dequantize(view_of(to), pointer(stream)); },
          WithoutGil());
  module.def(
      "packed_bytes",
      [](const std::vector<QuantizedMatrix>& experts, const Device& device) {
        return packed_experts_bytes(experts, device);
      },
      WithoutGil());
  module.def(
      "pack",
      [](const std::vector<QuantizedMatrix>& experts, const Device& device, const PyMemory& blob, uintptr_t stream,
         const std::optional<Gate>& gate) {
        return pack_experts(experts, device, {.blob = memory_of(blob), .stream = pointer(stream), .gate = gate});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def("attach", [](const Device& device, const nb::bytes& descriptor, const PyMemory& blob) {
    return attach(device, {static_cast<const std::byte*>(descriptor.data()), descriptor.size()}, memory_of(blob));
  });
}

// The scratch comes from the caller's framework, whose allocator knows the stream. Allocating takes as long as
// launching, so it is done only if the call would use it.
Memory allocate(const nb::callable& allocator, size_t bytes) {
  return {bytes == 0 ? nullptr : pointer(nb::cast<uintptr_t>(allocator(bytes))), bytes};
}

void multiply(const PyView& x, const OptionalView& x_scales, const PackedMatrix& w, const PyView& y, float alpha,
              float beta, const OptionalView& c, const OptionalView& bias, uintptr_t stream,
              const nb::callable& allocator, bool batch_invariant, int64_t threads, int activations,
              bool blob_unchanged) {
  MatmulOptions options{.alpha = alpha,
                        .beta = beta,
                        .c = view_of(c),
                        .bias = view_of(bias),
                        .stream = pointer(stream),
                        .batch_invariant = batch_invariant,
                        .threads = {threads},
                        .activations = static_cast<Activations>(activations),
                        .blob_unchanged = blob_unchanged,
                        .x_scales = view_of(x_scales)};
  options.scratch = allocate(allocator, call_scratch_bytes(view_of(x), w, view_of(y), options));
  const nb::gil_scoped_release released;
  matmul(view_of(x), w, view_of(y), options);
}

// One product, or the two of a block of experts.
void multiply_routed(const PyView& x, const std::vector<PackedMatrix>& products,
                     const std::vector<OptionalView>& biases, const PyView& y, float alpha, float beta,
                     const OptionalView& c, int64_t tokens, int64_t choices, uintptr_t ids, int id_type,
                     uintptr_t weights, bool weights_on_input, uintptr_t stream, const nb::callable& allocator,
                     bool batch_invariant, int64_t threads, int activations, bool blob_unchanged) {
  const bool is_block = products.size() > 1;
  const ExpertLayer layer{products.at(0), products.back(), view_of(biases.at(0)), view_of(biases.back())};
  const size_t bytes = is_block ? expert_block_scratch_bytes(layer, tokens, choices)
                                : routed_scratch_bytes(products[0], tokens, choices);
  const Routing routing{.tokens = tokens,
                        .choices = choices,
                        .ids = pointer(ids),
                        .weights = pointer(weights),
                        .id_type = static_cast<IdType>(id_type),
                        .weights_on_input = weights_on_input};
  const MatmulOptions options{.alpha = alpha,
                              .beta = beta,
                              .c = view_of(c),
                              .bias = is_block ? View{} : view_of(biases[0]),
                              .stream = pointer(stream),
                              .scratch = allocate(allocator, bytes),
                              .batch_invariant = batch_invariant,
                              .threads = {threads},
                              .activations = static_cast<Activations>(activations),
                              .blob_unchanged = blob_unchanged};
  const nb::gil_scoped_release released;
  if (is_block) return expert_block(view_of(x), layer, routing, view_of(y), options);
  routed_matmul(view_of(x), products[0], routing, view_of(y), options);
}

void normalize(const Device& device, const PyView& x, const PyView& weight, const PyView& y, float epsilon,
               float weight_offset, const OptionalView& residual, const OptionalView& sum, uintptr_t stream) {
  rms_norm(device, view_of(x), view_of(weight), view_of(y),
           {.epsilon = epsilon,
            .weight_offset = weight_offset,
            .residual = view_of(residual),
            .sum = view_of(sum),
            .stream = pointer(stream)});
}

void bind_products(nb::module_& module) {
  module.def("rms_norm", normalize, "device"_a, "x"_a, "weight"_a, "y"_a, "epsilon"_a, "weight_offset"_a,
             "residual"_a.none(), "sum"_a.none(), "stream"_a, WithoutGil());
  module.def("matmul", multiply, "x"_a, "x_scales"_a.none(), "w"_a, "y"_a, "alpha"_a, "beta"_a, "c"_a.none(),
             "bias"_a.none(), "stream"_a, "allocator"_a, "batch_invariant"_a, "threads"_a, "activations"_a,
             "blob_unchanged"_a);
  module.def("multiply_routed", multiply_routed, "x"_a, "products"_a, "biases"_a, "y"_a, "alpha"_a, "beta"_a,
             "c"_a.none(), "tokens"_a, "choices"_a, "ids"_a, "id_type"_a, "weights"_a, "weights_on_input"_a, "stream"_a,
             "allocator"_a, "batch_invariant"_a, "threads"_a, "activations"_a, "blob_unchanged"_a);
}

}  // namespace
}  // namespace nybble::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's
  using namespace nybble::python;
  nanobind::set_leak_warnings(false);  // torch keeps its operators, and so their cache, past the end of Python
  nanobind::register_exception_translator(translate);
  module.attr("version") = nybble::version();
  bind_arrays(module);
  bind_matrix(module);
  bind_entry(module);
  bind_checkpoint(module);
  bind_gate(module);
  bind_packing(module);
  bind_products(module);
}
