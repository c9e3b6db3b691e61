#pragma once

#include <nybble/matmul.h>
#include <nybble/packed.hpp>

namespace nybble {

enum class Activations : nybble_activations {
  int16 = NYBBLE_ACTIVATIONS_INT16,
  int8 = NYBBLE_ACTIVATIONS_INT8,
  f32 = NYBBLE_ACTIVATIONS_F32,
  fp8 = NYBBLE_ACTIVATIONS_FP8
};

// See nybble_matmul_options.
struct MatmulOptions {
  float alpha = 1;
  float beta = 0;
  View c = {};     // left as 0 x 0 if there is none
  View bias = {};  // likewise
  void* stream = nullptr;
  Memory scratch = {};
  bool batch_invariant = false;
  bool overlap_launches = true;
  Threads threads = {};
  Activations activations = Activations::int16;
  bool blob_unchanged = false;
  View x_scales = {};  // of an E4M3 x
};

namespace detail {

// The C options with the structs that they point to.
struct CMatmulOptions {
  explicit CMatmulOptions(const MatmulOptions& from)
      : c(to_c(from.c)),
        bias(to_c(from.bias)),
        x_scales(to_c(from.x_scales)),
        threads(to_c(from.threads)),
        options{sizeof(nybble_matmul_options),
                from.alpha,
                from.beta,
                if_given(c),
                if_given(bias),
                from.stream,
                from.scratch.data,
                from.scratch.bytes,
                from.scratch.offset,
                from.batch_invariant,
                from.overlap_launches,
                &threads,
                static_cast<nybble_activations>(from.activations),
                0,
                from.blob_unchanged,
                if_given(x_scales)} {}
  CMatmulOptions(const CMatmulOptions&) = delete;
  CMatmulOptions& operator=(const CMatmulOptions&) = delete;

  const nybble_matmul_options* get() const { return &options; }

  nybble_view c;
  nybble_view bias;
  nybble_view x_scales;
  nybble_threads threads;
  nybble_matmul_options options;
};

}  // namespace detail

inline void matmul(const View& x, const PackedMatrix& w, const View& y, const MatmulOptions& options = {}) {
  using namespace detail;
  check(nybble_matmul(address(to_c(x)), w.handle(), address(to_c(y)), CMatmulOptions(options).get()));
}

inline size_t scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_scratch_bytes, w.handle(), max_m, CMatmulOptions(options).get());
}

inline size_t call_scratch_bytes(const View& x, const PackedMatrix& w, const View& y,
                                 const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_call_scratch_bytes, address(to_c(x)), w.handle(), address(to_c(y)),
                         CMatmulOptions(options).get());
}

inline void reference_matmul(const View& x, const QuantizedMatrix& w, const View& y,
                             const MatmulOptions& options = {}) {
  using namespace detail;
  check(nybble_reference_matmul(address(to_c(x)), w.handle(), address(to_c(y)), CMatmulOptions(options).get()));
}

}  // namespace nybble
