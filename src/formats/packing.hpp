// A packing is one way to spread a quantized layer over tensors. Each has a file, and a line in checkpoint.cpp.
#pragma once

#include <functional>
#include <span>

#include "core/matrix.hpp"
#include "formats/modules.hpp"
#include "formats/writers/writer.hpp"

namespace nybble::impl::formats {

// What headers tell of a layer, and how to read the rest.
struct Layer {
  // Refuses all but (n, k) and (experts, n, k), each from 1 to 2^30.
  void set_shape(const Shape& sizes);

  int64_t experts() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t n() const { return shape[shape.size() - 2]; }
  int64_t k() const { return shape.back(); }
  Shape with_columns(int64_t columns) const;

  // Gives a format the layer's sizes, and notes its group size. Refuses one that no kernel runs.
  Format complete(Format kind, std::optional<int64_t> groups = {});

  std::string format = "unknown";
  Shape shape = {};
  int64_t group_size = whole_row;
  std::function<QuantizedMatrix(int64_t expert, const Threads&)> read = {};  // need not normalize
  std::function<const char*()> warning = {};                                 // see nybble_checkpoint_warning
};

// Each returns false for a module that is not its own. For one that is, it fills in `layer`, or as much as it can
// before it throws the reason why the layer cannot be read. None looks at codes or scales before `read` is called.
bool recognize_gguf(const Module& module, const Writer& writer, Layer& layer);
bool recognize_torchao(const Module& module, const Writer& writer, Layer& layer);
bool recognize_comfy(const Module& module, const Writer& writer, Layer& layer);
bool recognize_awq(const Module& module, const Writer& writer, Layer& layer);
bool recognize_gptq(const Module& module, const Writer& writer, Layer& layer);
bool recognize_compressed_tensors(const Module& module, const Writer& writer, Layer& layer);
bool recognize_bitsandbytes(const Module& module, const Writer& writer, Layer& layer);
bool recognize_quark_integers(const Module& module, const Writer& writer, Layer& layer);
bool recognize_modelopt(const Module& module, const Writer& writer, Layer& layer);
bool recognize_gpt_oss(const Module& module, const Writer& writer, Layer& layer);
bool recognize_mlx(const Module& module, const Writer& writer, Layer& layer);
bool recognize_bytes(const Module& module, const Writer& writer, Layer& layer);
bool recognize_other(const Module& module, const Writer& writer, Layer& layer);

// Whether a module that no packing has recognized may yet be quantized, by a writer whose tensors are not known.
bool may_be_quantized(const Module& module);

// What the writer means by a module's codes. Refuses, under its name, any meaning but these.
std::string meaning_of(const PerModule<std::string>& meanings, const Module& module,
                       std::initializer_list<std::string_view> accepted, Layer& layer);

// The shape of the codes in a tensor that packs them along its rows.
Shape unpacked_shape(const Tensor& packed, int64_t codes_per_element);

// Fills the `rows` equal rows of `to` from rows that may be longer.
void copy_rows(const uint8_t* from, int64_t from_row_bytes, int64_t rows, std::span<uint8_t> to,
               const Threads& threads);

// For writers that put the first code of a byte in its high nibble.
void copy_swapping_nibbles(std::span<const uint8_t> from, uint8_t* to);

// From I32 [k], or [experts, k].
void read_group_index(const Tensor& from, QuantizedMatrix& matrix, int64_t expert = 0);

}  // namespace nybble::impl::formats
