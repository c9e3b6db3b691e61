#include <vector>

#include "api/boundary.hpp"
#include "core/arrays.hpp"
#include "core/quantize.hpp"
#include "core/slice.hpp"
#include "formats/gguf_layers.hpp"

using namespace nybble::impl;

nybble_status nybble_matrix_create(const nybble_arrays* arrays, nybble_matrix** matrix) {
  return create(matrix, [&] { return matrix_from_arrays(read_struct("arrays", arrays)); });
}

nybble_status nybble_matrix_from_gguf(const char* type, const void* blocks, size_t bytes, int64_t n, int64_t k,
                                      const nybble_threads* threads, nybble_matrix** matrix) {
  return create(matrix, [&] {
    const std::span all(static_cast<const uint8_t*>(not_null("the pointer to the blocks", blocks)), bytes);
    return formats::read_gguf_blocks(not_null("the blocks' type", type), all, n, k, read_threads(threads));
  });
}

void nybble_matrix_free(nybble_matrix* matrix) { delete matrix; }

nybble_status nybble_matrix_arrays(const nybble_matrix* matrix, nybble_arrays* arrays) {
  return guarded([&] {
    if (const Format& format = not_null("the matrix", matrix)->format; format.is_wide()) {
      fail(NYBBLE_UNSUPPORTED, "the codes have {} bits, and are not nibbles; to take any width, ask for wide_arrays",
           format.code_bits);
    }
    write_struct("arrays", arrays, arrays_of(*matrix));
  });
}

nybble_status nybble_matrix_wide_arrays(const nybble_matrix* matrix, nybble_arrays* arrays) {
  return guarded([&] {
    require(size_of_given("arrays", arrays) > offsetof(nybble_arrays, float_codes),
            "the arrays' struct_size is that of a release without code_bits");
    write_struct("arrays", arrays, arrays_of(*not_null("the matrix", matrix)));
  });
}

nybble_status nybble_matrix_dequantize(const nybble_matrix* matrix, const nybble_view* weights,
                                       const nybble_threads* threads) {
  return guarded([&] {
    dequantize(*not_null("the matrix", matrix), read_view("the weights' view", weights), read_threads(threads));
  });
}

nybble_status nybble_matrix_slice_n(const nybble_matrix* matrix, int64_t begin, int64_t end, nybble_matrix** slice) {
  return create(slice, [&] { return slice_n(*not_null("the matrix", matrix), begin, end); });
}

nybble_status nybble_matrix_slice_k(const nybble_matrix* matrix, int64_t begin, int64_t end, nybble_matrix** slice) {
  return create(slice, [&] { return slice_k(*not_null("the matrix", matrix), begin, end); });
}

nybble_status nybble_matrix_join(const nybble_matrix* const* parts, size_t count, nybble_matrix** joined) {
  return create(joined, [&] {
    std::vector<const QuantizedMatrix*> matrices;
    for (size_t i = 0; i < count; ++i) matrices.push_back(not_null("a part", not_null("the list of parts", parts)[i]));
    return join(matrices);
  });
}

nybble_status nybble_quantize(const nybble_view* weights, const nybble_quantize_options* options,
                              nybble_matrix** matrix) {
  return create(matrix, [&] {
    const auto given = options_or_defaults(options);
    const View importance = given.importance != nullptr ? read_view("the importance", given.importance) : View{};
    return quantize(read_view("the weights' view", weights),
                    {given.group_size, static_cast<DType>(given.scale_type), given.zero_points, given.search_scales,
                     importance, given.code_bits == 0 ? 4 : given.code_bits},
                    read_threads(given.threads));
  });
}
