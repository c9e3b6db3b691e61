// nybble._core: the C++ API with plain numbers for addresses. It knows nothing of NumPy or torch, so one build serves
// every version of both. The Python package checks each address and keeps its memory alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <nybble/nybble.hpp>

namespace nybble::python {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// _core.pyi names the fields of these.
using PyView = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>;
using PyMemory = std::tuple<uintptr_t, size_t>;
using PyFormat = std::tuple<int64_t, int64_t, int64_t, int64_t, int, bool, int, int64_t, bool>;
using PyAddresses = std::array<uintptr_t, 9>;
using PyGate = std::tuple<int, int, float, float>;
using PyRouting = std::tuple<int64_t, int64_t, uintptr_t, uintptr_t>;
using PyOptions = std::tuple<float, float, std::optional<PyView>, std::optional<PyView>, uintptr_t, PyMemory, bool,
                             int64_t, int, bool>;

template <class Value = void>
Value* pointer(uintptr_t address) {
  return reinterpret_cast<Value*>(address);
}

uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

View view_of(const std::optional<PyView>& view) {
  if (!view) return {};
  const auto [address, dtype, rows, columns, row_stride] = *view;
  return {pointer(address), static_cast<DType>(dtype), rows, columns, row_stride};
}

Memory memory_of(const PyMemory& memory) { return {pointer(std::get<0>(memory)), std::get<1>(memory)}; }

Routing routing_of(const PyRouting& routing) {
  const auto [tokens, choices, ids, weights] = routing;
  return {tokens, choices, pointer(ids), pointer(weights)};
}

MatmulOptions options_of(const PyOptions& options) {
  const auto& [alpha, beta, c, bias, stream, scratch, batch_invariant, threads, activations, blob_unchanged] = options;
  return {alpha,           beta,
          view_of(c),      view_of(bias),
          pointer(stream), memory_of(scratch),
          batch_invariant, true,
          {threads},       static_cast<Activations>(activations),
          blob_unchanged};
}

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

QuantizedMatrix make_matrix(const PyFormat& format, const PyAddresses& at) {
  const auto [n, k, group_size, groups, scale_type, signed_codes, subscale_type, scale_span, scales_divide] = format;
  return QuantizedMatrix({n, k, group_size, groups, static_cast<DType>(scale_type), signed_codes,
                          pointer<uint8_t>(at[0]), pointer(at[1]), pointer<uint8_t>(at[2]), pointer(at[3]),
                          pointer(at[4]), pointer<float>(at[5]), pointer<int32_t>(at[6]), contiguous,
                          static_cast<SubscaleType>(subscale_type), pointer<uint8_t>(at[7]), pointer<uint8_t>(at[8]),
                          scale_span, scales_divide});
}

std::tuple<PyFormat, PyAddresses> arrays_of(const QuantizedMatrix& matrix) {
  const Arrays a = matrix.arrays();
  return {
      {a.n, a.k, a.group_size, a.groups, static_cast<int>(a.scale_type), a.signed_codes,
       static_cast<int>(a.subscale_type), a.scale_span, a.scales_divide},
      {address_of(a.codes), address_of(a.scales), address_of(a.zeros), address_of(a.float_zeros), address_of(a.offsets),
       address_of(a.table), address_of(a.group_index), address_of(a.subscales), address_of(a.suboffsets)}};
}

void bind_matrix(nb::module_& module) {
  nb::class_<QuantizedMatrix>(module, "Matrix")
      .def("arrays", arrays_of)
      .def(
          "dequantize", [](const QuantizedMatrix& matrix, const PyView& to) { matrix.dequantize(view_of(to)); },
          WithoutGil())
      .def("slice_n", &QuantizedMatrix::slice_n, WithoutGil())
      .def("slice_k", &QuantizedMatrix::slice_k, WithoutGil());
  module.def("make_matrix", make_matrix, WithoutGil());
  module.def("join", join, WithoutGil());
  module.def(
      "quantize",
      [](const PyView& weights, int64_t group_size, int scale_type, bool zero_points, bool search_scales,
         const PyView& importance) {
        return quantize(
            view_of(weights),
            {group_size, static_cast<DType>(scale_type), zero_points, search_scales, {}, view_of(importance)});
      },
      WithoutGil());
}

nb::tuple tuple_of(const Entry& entry) {
  return nb::make_tuple(static_cast<int>(entry.kind), text_of(entry.name), text_of(entry.format), entry.shape,
                        entry.group_size, entry.bytes, entry.has_bias, text_of(entry.problem), address_of(entry.data));
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), WithoutGil())
      .def("info",
           [](const Checkpoint& file) {
             const CheckpointInfo info = file.info();
             return std::tuple(info.writer, info.problem, info.warnings);
           })
      .def("entries",
           [](const Checkpoint& file) {
             nb::list entries;
             for (const Entry& entry : file.entries()) entries.append(tuple_of(entry));
             return entries;
           })
      .def("find", [](const Checkpoint& file, const std::string& name) { return tuple_of(file.find(name)); })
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

PackedMatrix pack_into(const std::vector<QuantizedMatrix>& experts, const Device& device, const PyMemory& blob,
                       uintptr_t stream, const std::optional<PyGate>& gate) {
  PackOptions options{memory_of(blob), pointer(stream)};
  if (gate) {
    const auto [rows, activation, limit, sharpness] = *gate;
    options.gate = {static_cast<GateRows>(rows), static_cast<GateActivation>(activation), limit, sharpness};
  }
  return pack_experts(experts, device, options);
}

void bind_packing(nb::module_& module) {
  nb::class_<Device>(module, "Device").def(nb::init<const std::string&>(), WithoutGil());
  nb::class_<PackedMatrix>(module, "Packed")
      .def(
          "describe",
          [](const PackedMatrix& w) { return std::tuple(w.experts(), w.n(), w.k(), w.outputs(), w.has_group_index()); })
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
  module.def("pack", pack_into, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def("attach", [](const Device& device, const nb::bytes& descriptor, const PyMemory& blob) {
    return attach(device, {static_cast<const std::byte*>(descriptor.data()), descriptor.size()}, memory_of(blob));
  });
}

void bind_products(nb::module_& module) {
  module.def("scratch_bytes", [](const PackedMatrix& w, int64_t rows) { return scratch_bytes(w, rows); });
  module.def(
      "matmul",
      [](const PyView& x, const PackedMatrix& w, const PyView& y, const PyOptions& options) {
        matmul(view_of(x), w, view_of(y), options_of(options));
      },
      WithoutGil());
  module.def("routed_scratch_bytes", [](const std::vector<PackedMatrix>& products, int64_t tokens, int64_t choices) {
    return products.size() == 1 ? routed_scratch_bytes(products[0], tokens, choices)
                                : expert_block_scratch_bytes({products.at(0), products.at(1)}, tokens, choices);
  });
  module.def(
      "multiply_routed",
      [](const PyView& x, const std::vector<PackedMatrix>& products, const std::vector<std::optional<PyView>>& biases,
         const PyRouting& routing, const PyView& y, const PyOptions& given) {
        MatmulOptions options = options_of(given);
        if (products.size() == 1) {
          options.bias = view_of(biases.at(0));
          return routed_matmul(view_of(x), products[0], routing_of(routing), view_of(y), options);
        }
        expert_block(view_of(x), {products.at(0), products.at(1), view_of(biases.at(0)), view_of(biases.at(1))},
                     routing_of(routing), view_of(y), options);
      },
      WithoutGil());
}

}  // namespace
}  // namespace nybble::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's
  using namespace nybble::python;
  nanobind::set_leak_warnings(false);  // torch keeps its operators, and so their cache, past the end of Python
  nanobind::register_exception_translator(translate);
  module.attr("version") = nybble::version();
  bind_matrix(module);
  bind_checkpoint(module);
  bind_packing(module);
  bind_products(module);
}
