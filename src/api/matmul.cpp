#include <nybble/unstable.h>

#include <string>

#include "api/boundary.hpp"

namespace nybble::impl {
namespace {

struct Call {
  View x;
  Epilogue epilogue;
  MatmulOptions options;
};

Call read_call(const nybble_view* x_view, const Format& w, const Gate& gate, const nybble_view* y_view,
               const nybble_matmul_options* options, Types accepted, Addressing addressing) {
  const auto given = options_or_defaults(options);
  const View x = read_view("x", x_view, accepted == Types::kernel ? Types::with_e4m3 : Types::all, addressing);
  const View y = read_view("y", y_view, accepted, addressing);
  const View c = given.c != nullptr ? read_view("c", given.c, accepted, addressing) : View{};
  const View bias = given.bias != nullptr ? read_view("the bias", given.bias, accepted, addressing) : View{};
  const View scales =
      given.x_scales != nullptr ? read_view("x_scales", given.x_scales, Types::all, addressing) : View{};
  Call call{x,
            make_epilogue(x, w, gate, y, given.alpha, given.beta, given.c != nullptr ? &c : nullptr,
                          given.bias != nullptr ? &bias : nullptr),
            read_options(given)};
  call.options.x_scales = make_x_scales(x, given.x_scales != nullptr ? &scales : nullptr, y);
  return call;
}

Call read_call(const nybble_view* x, const PackedMatrix& w, const nybble_view* y,
               const nybble_matmul_options* options) {
  const Addressing addressing = w.device->addressing();
  const Call call = read_call(x, w.descriptor.original, w.descriptor.gate, y, options, Types::kernel, addressing);
  if (call.x.dtype == DType::e4m3) {
    if (w.device->info().backend != NYBBLE_BACKEND_CUDA)
      fail(NYBBLE_UNSUPPORTED, "x is e4m3, which only CUDA takes; on {} pass f16, bf16 or f32", w.device->info().name);
    require(call.options.activations == Activations::fp8, "x is e4m3, so activations must be fp8");
  }
  const View blob = memory_view(w.blob, addressing);
  const View scratch = memory_view(call.options.scratch, addressing);
  require(!overlap(blob, call.epilogue.y), "y overlaps the packed matrix; they must share no memory");
  for (const View& other :
       {call.x, call.options.x_scales, call.epilogue.y, call.epilogue.c, call.epilogue.bias, blob}) {
    require(!overlap(scratch, other), "the scratch overlaps x, y, c, the bias or the matrix; it must share no memory");
  }
  return call;
}

}  // namespace
}  // namespace nybble::impl

using namespace nybble::impl;

nybble_status nybble_matmul(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                            const nybble_matmul_options* options) {
  return guarded([&] {
    const PackedMatrix& matrix = lone_matrix_of(w);
    const Call call = read_call(x, matrix, y, options);
    if (!call.x.empty()) matrix.device->matmul(call.x, matrix, call.epilogue, call.options);
  });
}

nybble_status nybble_scratch_bytes(const nybble_packed* w, int64_t max_m, const nybble_matmul_options* options,
                                   size_t* bytes) {
  return guarded([&] {
    const PackedMatrix& matrix = matrix_of(w);
    require(max_m >= 0, "max_m is {}; it cannot be negative", max_m);
    *not_null("bytes", bytes) = matrix.device->scratch_bytes(matrix, max_m, read_options(options_or_defaults(options)));
  });
}

nybble_status nybble_call_scratch_bytes(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                                        const nybble_matmul_options* options, size_t* bytes) {
  return guarded([&] {
    const PackedMatrix& matrix = lone_matrix_of(w);
    const Call call = read_call(x, matrix, y, options);
    const bool uses_any =
        !call.x.empty() && matrix.device->would_use_scratch(call.x, matrix, call.epilogue, call.options);
    *not_null("bytes", bytes) = uses_any ? matrix.device->scratch_bytes(matrix, call.x.rows, call.options) : 0;
  });
}

nybble_status nybble_reference_matmul(const nybble_view* x, const nybble_matrix* w, const nybble_view* y,
                                      const nybble_matmul_options* options) {
  return guarded([&] {
    const Call call =
        read_call(x, not_null("the matrix", w)->format, {}, y, options, Types::with_f64, Addressing::pointers);
    reference_matmul(call.x, *w, call.epilogue, call.options);
  });
}

nybble_status nybble_unstable_kernel_name(const nybble_device* device, size_t position, const char** name) {
  return guarded([&] {
    const auto names = device_of(device)->kernel_names();
    *not_null("name", name) = position < names.size() ? names[position] : nullptr;
  });
}

nybble_status nybble_unstable_device_facts(const nybble_device* device, const char** facts) {
  return guarded([&] {
    thread_local std::string text;
    text = device_of(device)->describe_facts();
    *not_null("facts", facts) = text.c_str();
  });
}

nybble_status nybble_unstable_force(const nybble_packed* w, const char* plan, nybble_packed** forced) {
  return create(forced, [&] { return force(matrix_of(w), not_null("the plan", plan)); });
}

nybble_status nybble_unstable_plan(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                                   const nybble_matmul_options* options, const char** plan) {
  return guarded([&] {
    thread_local std::string text;
    const PackedMatrix& matrix = lone_matrix_of(w);
    const Call call = read_call(x, matrix, y, options);
    text = call.x.empty() ? "none" : matrix.device->describe_plan(call.x, matrix, call.epilogue, call.options);
    *not_null("plan", plan) = text.c_str();
  });
}
