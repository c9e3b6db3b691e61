// A packing is one way to spread a quantized layer over tensors. Each has a file, and a line in checkpoint.cpp.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>

#include "core/matrix.hpp"
#include "formats/config.hpp"
#include "formats/tensor.hpp"

namespace nybble::impl::formats {

// The tensors that share a stem, by the rest of their names: "qweight", "scales", "bias".
struct Module {
  const Tensor* find(std::string_view part) const;

  // These refuse a part that is missing or is not as asked.
  const Tensor& get(std::string_view part) const;
  const Tensor& get(std::string_view part, std::string_view type, const Shape& shape) const;
  const Tensor& get_floats(std::string_view part, const Shape& shape) const;

  // Refuses any part but these and the bias: a tensor that is not understood may change what the others mean.
  void allow_only(std::initializer_list<std::string_view> known) const;

  std::map<std::string, const Tensor*, std::less<>> parts;
};

// What headers tell of a layer, and how to read the rest.
struct Layer {
  std::string format = "unknown";
  Shape shape = {};
  int64_t group_size = whole_row;
  std::function<QuantizedMatrix(const Threads&)> read = {};
};

// Each returns false for a module that is not its own. For one that is, it fills in `layer`, or as much as it can
// before it throws the reason why the layer cannot be read. None looks at a tensor's data before `read` is called.
bool recognize_q4_0(const Module& module, const Config& config, Layer& layer);
bool recognize_awq(const Module& module, const Config& config, Layer& layer);
bool recognize_gptq(const Module& module, const Config& config, Layer& layer);
bool recognize_other(const Module& module, const Config& config, Layer& layer);

// The config's group size, if it cuts k inputs into that many groups. It may not: a layer can have its own.
std::optional<int64_t> labelled_group_size(int64_t k, int64_t groups, const Config& config);

// Refuses a group size that no kernel runs, and spells one group as `whole_row`.
int64_t checked_group_size(int64_t k, int64_t group_size);

}  // namespace nybble::impl::formats
