// What every container is read into.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/dtype.hpp"
#include "core/error.hpp"
#include "formats/mapped_file.hpp"

namespace nybble::impl::formats {

// Far above any real model. They keep a damaged header from taking long, and arithmetic on shapes from overflowing.
inline constexpr uint64_t max_tensors = 1 << 20;
inline constexpr uint64_t max_name_bytes = 1024;
inline constexpr uint64_t max_rank = 8;
inline constexpr uint64_t max_elements = uint64_t{1} << 48;

using Shape = std::vector<int64_t>;  // slowest dimension first

struct Tensor {
  std::string name;
  std::string type = "unknown";  // as safetensors and GGUF spell it: "F16", "I32", "Q4_0"
  bool in_blocks = false;        // a GGUF type that holds its own scales
  Shape shape = {};
  uint64_t bytes = 0;
  const uint8_t* data = nullptr;  // not aligned; null if there is a problem
  std::optional<Error> problem = {};
  std::shared_ptr<const MappedFile> file = {};

  // Appends a dimension, within the limits above.
  void add_dimension(uint64_t size);
  uint64_t elements() const;

  // Points at `bytes` bytes, `offset` past `base` in the file, or records that the file ends too soon.
  void locate(uint64_t base, uint64_t offset);

  // Throws the problem, if there is one.
  std::string_view contents() const;

  // The start of one of `count` equal parts, such as an expert.
  const uint8_t* slab(int64_t index, int64_t count) const { return data + index * (bytes / count); }

  // Nothing unless the type is F16, BF16 or F32.
  std::optional<DType> float_type() const;

  // Such as "I32 [512, 4096]".
  std::string type_and_shape() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// What headers hold beside their tensors, as keys and texts. The files of a model may give one key several texts.
using Metadata = std::set<std::pair<std::string, std::string>>;

// Refuses a second tensor of one name, and whatever passes the limits above.
void add_tensor(Tensors& tensors, Tensor tensor);

}  // namespace nybble::impl::formats
