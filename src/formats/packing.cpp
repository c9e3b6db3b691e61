#include "formats/packing.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace nybble::impl::formats {
namespace {

[[noreturn]] void refuse(const Tensor& tensor, std::string_view type, const Shape& shape) {
  fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must be {} [{}]", tensor.name, tensor.type_and_shape(), type,
       fmt::join(shape, ", "));
}

}  // namespace

const Tensor* Module::find(std::string_view part) const {
  const auto found = parts.find(part);
  return found != parts.end() ? found->second : nullptr;
}

const Tensor& Module::get(std::string_view part) const {
  const Tensor* tensor = find(part);
  if (tensor == nullptr) fail(NYBBLE_BAD_FILE, "its {} tensor is missing", part);
  return *tensor;
}

const Tensor& Module::get(std::string_view part, std::string_view type, const Shape& shape) const {
  const Tensor& tensor = get(part);
  if (tensor.type != type || tensor.shape != shape) refuse(tensor, type, shape);
  return tensor;
}

const Tensor& Module::get_floats(std::string_view part, const Shape& shape) const {
  const Tensor& tensor = get(part);
  if (!tensor.float_type() || tensor.shape != shape) refuse(tensor, "F16, BF16 or F32", shape);
  return tensor;
}

void Module::allow_only(std::initializer_list<std::string_view> known) const {
  for (const auto& [part, tensor] : parts) {
    if (part != "bias" && std::ranges::count(known, part) == 0) {
      fail(NYBBLE_UNSUPPORTED, "it has a tensor '{}' whose effect on the product is unknown", tensor->name);
    }
  }
}

std::optional<int64_t> labelled_group_size(int64_t k, int64_t groups, const Config& config) {
  const int64_t size = config.integer({"group_size", "q_group_size"}).value_or(0);
  return size > 0 && size < k && ceil_div(k, size) == groups ? std::optional(size) : std::nullopt;
}

int64_t checked_group_size(int64_t k, int64_t group_size) {
  if (group_size >= k) return whole_row;
  if (group_size % group_granule != 0) {
    fail(NYBBLE_UNSUPPORTED, "it has groups of {}, which is neither a multiple of {} nor the whole row", group_size,
         group_granule);
  }
  return group_size;
}

}  // namespace nybble::impl::formats
