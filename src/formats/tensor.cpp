#include "formats/tensor.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

namespace nybble::impl::formats {

void Tensor::add_dimension(uint64_t size) {
  if (shape.size() == max_rank) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' in {} has more than {} dimensions", name, file->name(), max_rank);
  }
  // An empty dimension counts as 1, so that it cannot hide the size of the others.
  uint64_t room = max_elements;
  for (const int64_t earlier : shape) room /= std::max<uint64_t>(earlier, 1);
  if (size > room) fail(NYBBLE_BAD_FILE, "tensor '{}' in {} has more than 2^48 elements", name, file->name());
  shape.push_back(static_cast<int64_t>(size));
}

uint64_t Tensor::elements() const { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

void Tensor::locate(uint64_t base, uint64_t offset) {
  const uint64_t size = file->bytes().size();
  if (base <= size && offset <= size - base && bytes <= size - base - offset) {
    data = file->bytes().data() + base + offset;
  } else {
    problem = Error(NYBBLE_BAD_FILE, fmt::format("{} is truncated: its {} bytes end before tensor '{}' does; its "
                                                 "download may not have finished",
                                                 file->name(), size, name));
  }
}

std::string_view Tensor::contents() const {
  if (problem) throw Error(*problem);
  return {reinterpret_cast<const char*>(data), bytes};
}

std::optional<DType> Tensor::float_type() const {
  if (type == "F16") return DType::f16;
  if (type == "BF16") return DType::bf16;
  if (type == "F32") return DType::f32;
  return std::nullopt;
}

std::string Tensor::type_and_shape() const { return fmt::format("{} [{}]", type, fmt::join(shape, ", ")); }

void add_tensor(Tensors& tensors, Tensor tensor) {
  const std::string name = tensor.name;
  const std::string& file = tensor.file->name();
  if (name.size() > max_name_bytes || name.find('\0') != std::string::npos) {
    fail(NYBBLE_BAD_FILE, "{} has a tensor name that holds a NUL or is longer than {} bytes", file, max_name_bytes);
  }
  if (tensors.size() == max_tensors) fail(NYBBLE_BAD_FILE, "{} has more than {} tensors", file, max_tensors);
  if (const auto first = tensors.find(name); first != tensors.end()) {
    if (first->second.file == tensor.file) fail(NYBBLE_BAD_FILE, "{} has two tensors named '{}'", file, name);
    fail(NYBBLE_BAD_FILE, "{} and {} both hold a tensor '{}'; open one of them instead of their folder",
         first->second.file->name(), file, name);
  }
  tensors.emplace(name, std::move(tensor));
}

}  // namespace nybble::impl::formats
