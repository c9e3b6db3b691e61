// The header's length in 64 bits, the header as JSON, data.
#include "formats/safetensors.hpp"

#include <algorithm>

#include "formats/json.hpp"

namespace nybble::impl::formats {
namespace {

constexpr uint64_t length_bytes = 8;

// A type's name has its bits as the first number in it: F16, BF16, F8_E4M3, F4.
std::optional<uint64_t> bits_of(const std::string& type) {
  if (type == "BOOL") return 8;
  for (const uint64_t bits : {4, 6, 8, 16, 32, 64}) {
    for (const char* kind : {"U", "I", "F", "BF", "C"}) {
      if (type.substr(0, type.find('_')) == kind + std::to_string(bits)) return bits;
    }
  }
  return std::nullopt;
}

std::string_view header_of(const MappedFile& file) {
  const std::string_view text = file.text();
  if (text.size() <= length_bytes || text[length_bytes] != '{') {
    const bool pickled = text.starts_with("PK\3\4") || text.starts_with("\x80\2");
    fail(pickled ? NYBBLE_UNSUPPORTED : NYBBLE_BAD_FILE, "{} is {}; nybble reads safetensors and GGUF files",
         file.name(), pickled ? "a zip archive or a PyTorch pickle" : "of an unknown kind");
  }
  const auto length = load_unaligned<uint64_t>(text.data());
  if (length > max_json_bytes) {
    fail(NYBBLE_BAD_FILE, "{} has a header of {} bytes; the limit is {}", file.name(), length, max_json_bytes);
  }
  if (length > text.size() - length_bytes) {
    fail(NYBBLE_BAD_FILE, "{} is truncated: its {} bytes end inside its header", file.name(), text.size());
  }
  return text.substr(length_bytes, length);
}

bool is_list_of_sizes(const Json& json) {
  return json.is_array() && std::all_of(json.begin(), json.end(), [](const Json& x) { return x.is_number_unsigned(); });
}

struct Extent {
  uint64_t begin;
  uint64_t end;
  auto operator<=>(const Extent&) const = default;
};

// Fills in the tensor's type, shape and size, and returns where it lies in the data.
Extent read_record(const Json& record, Tensor& tensor) {
  const Json& type = member(record, "dtype");
  const Json& shape = member(record, "shape");
  const Json& offsets = member(record, "data_offsets");
  if (!type.is_string() || !is_list_of_sizes(shape) || !is_list_of_sizes(offsets) || offsets.size() != 2 ||
      offsets[0].get<uint64_t>() > offsets[1].get<uint64_t>()) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' in {} needs a dtype, a shape and two ascending data_offsets", tensor.name,
         tensor.file->name());
  }
  const Extent extent{offsets[0].get<uint64_t>(), offsets[1].get<uint64_t>()};
  tensor.type = type.get<std::string>();
  for (const Json& size : shape) tensor.add_dimension(size.get<uint64_t>());
  tensor.bytes = extent.end - extent.begin;

  if (const auto bits = bits_of(tensor.type); !bits) {
    tensor.problem =
        Error(NYBBLE_UNSUPPORTED, fmt::format("tensor '{}' has the unknown dtype {}", tensor.name, tensor.type));
  } else if (const uint64_t needed = (tensor.elements() * *bits + 7) / 8; tensor.bytes != needed) {
    tensor.problem = Error(NYBBLE_BAD_FILE, fmt::format("tensor '{}' has {} bytes, but {} takes {}", tensor.name,
                                                        tensor.bytes, tensor.type_and_shape(), needed));
  }
  return extent;
}

// This also catches two records of one name, since the parser drops one and leaves its bytes unclaimed.
void require_tiling(std::vector<Extent> extents, const MappedFile& file) {
  std::ranges::sort(extents);
  uint64_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) {
      fail(NYBBLE_BAD_FILE, "the tensors of {} overlap or leave a gap at byte {} of the data", file.name(), covered);
    }
    covered = extent.end;
  }
}

// Judged by its spelling alone, because the files in a Hugging Face cache are links that do lead outside.
bool stays_in_folder(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

Tensors read_safetensors(const std::shared_ptr<const MappedFile>& file, Metadata* metadata) {
  const std::string_view header = header_of(*file);
  const Json records = parse_json_object(header, "the header of " + file->name());
  Tensors tensors;
  std::vector<Extent> extents;
  for (const auto& [name, record] : records.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    Tensor tensor{.name = name, .file = file};
    extents.push_back(read_record(record, tensor));
    if (!tensor.problem) tensor.locate(length_bytes + header.size(), extents.back().begin);
    add_tensor(tensors, std::move(tensor));
  }
  require_tiling(std::move(extents), *file);
  if (const Json& texts = member(records, "__metadata__"); metadata != nullptr && texts.is_object()) {
    for (const auto& [key, text] : texts.get_ref<const Json::object_t&>()) {
      if (text.is_string()) metadata->emplace(key, text.get<std::string>());
    }
  }
  return tensors;
}

ShardIndex read_shard_index(const MappedFile& file) {
  const Json json = parse_json_object(file.text(), file.name());
  const Json& map = member(json, "weight_map");
  if (!map.is_object() || map.empty()) fail(NYBBLE_BAD_FILE, "{} has no weight_map that lists tensors", file.name());
  ShardIndex index;
  for (const auto& [name, shard] : map.get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !stays_in_folder(shard.get<std::string>())) {
      fail(NYBBLE_BAD_FILE, "{} puts tensor '{}' in {}; it must name a file within its own folder", file.name(), name,
           shard.dump());
    }
    index.emplace(name, std::filesystem::path(shard.get<std::string>()).lexically_normal().string());
  }
  return index;
}

}  // namespace nybble::impl::formats
