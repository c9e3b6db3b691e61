// Sorts tensors by the layer that their names assign them to.
#pragma once

#include <initializer_list>
#include <string_view>

#include "formats/tensor.hpp"

namespace nybble::impl::formats {

// The tensors that share a stem, by the rest of their names: "qweight", "scales", "bias".
struct Module {
  const Tensor* find(std::string_view part) const;

  // These refuse a part that is missing or is not as asked.
  const Tensor& get(std::string_view part) const;
  const Tensor& get(std::string_view part, std::string_view type, const Shape& shape) const;
  const Tensor& get_floats(std::string_view part, const Shape& shape) const;

  // Refuses any part but these, the bias, and statistics for quantizing activations: a tensor that is not understood
  // may change what the others mean.
  void allow_only(std::initializer_list<std::string_view> known) const;

  std::string stem;
  std::map<std::string, const Tensor*, std::less<>> parts;
  const Tensor* nested = nullptr;  // one of a module within this one, such as a rotation or a low-rank correction
};

std::vector<Module> modules_of(const Tensors& tensors);

}  // namespace nybble::impl::formats
