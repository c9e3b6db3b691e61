// "GGUF", version, tensor count, setting count, settings, tensor records, padding, data.
#include "formats/gguf.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/arithmetic.hpp"
#include "formats/gguf_blocks.hpp"

namespace nybble::impl::formats {
namespace {

constexpr uint64_t max_header_bytes = uint64_t{256} << 20;
constexpr int max_array_nesting = 8;
constexpr size_t max_keys = 1 << 20;

struct TensorType {
  uint32_t id;
  const char* name;
  int64_t block_weights;
  int64_t block_bytes;
};

template <class Block>
constexpr TensorType in_blocks_of(uint32_t id, const char* name) {
  return {id, name, Block::weights, sizeof(Block)};
}

constexpr auto tensor_types = std::to_array<TensorType>({{0, "F32", 1, 4},
                                                         {1, "F16", 1, 2},
                                                         {30, "BF16", 1, 2},
                                                         {28, "F64", 1, 8},
                                                         {24, "I8", 1, 1},
                                                         {25, "I16", 1, 2},
                                                         {26, "I32", 1, 4},
                                                         {27, "I64", 1, 8},
                                                         in_blocks_of<BlockQ4_0>(2, "Q4_0"),
                                                         in_blocks_of<BlockQ4_1>(3, "Q4_1"),
                                                         in_blocks_of<BlockQ4_K>(12, "Q4_K"),
                                                         in_blocks_of<BlockQ4_0>(20, "IQ4_NL"),
                                                         in_blocks_of<BlockIQ4_XS>(23, "IQ4_XS"),
                                                         in_blocks_of<BlockMXFP4>(39, "MXFP4"),
                                                         in_blocks_of<BlockNVFP4>(40, "NVFP4"),
                                                         in_blocks_of<BlockQ5_0>(6, "Q5_0"),
                                                         in_blocks_of<BlockQ5_1>(7, "Q5_1"),
                                                         in_blocks_of<BlockQ5_K>(13, "Q5_K"),
                                                         in_blocks_of<BlockQ6_K>(14, "Q6_K"),
                                                         in_blocks_of<BlockQ8_0>(8, "Q8_0"),
                                                         {9, "Q8_1", 32, 36},
                                                         {10, "Q2_K", 256, 84},
                                                         {11, "Q3_K", 256, 110},
                                                         {15, "Q8_K", 256, 292},
                                                         {16, "IQ2_XXS", 256, 66},
                                                         {17, "IQ2_XS", 256, 74},
                                                         {18, "IQ3_XXS", 256, 98},
                                                         {19, "IQ1_S", 256, 50},
                                                         {21, "IQ3_S", 256, 110},
                                                         {22, "IQ2_S", 256, 82},
                                                         {29, "IQ1_M", 256, 56},
                                                         {34, "TQ1_0", 256, 54},
                                                         {35, "TQ2_0", 256, 66}});

constexpr auto retired_tensor_types = std::to_array<uint32_t>({4, 5, 31, 32, 33, 36, 37, 38});

// The types of settings, and the bytes of each. Strings and arrays have no fixed size.
enum ValueType : uint32_t { u16_value = 2, u32_value = 4, string_value = 8, array_value = 9 };
constexpr auto value_bytes = std::to_array<uint64_t>({1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8});

// Walks through the header, and never past the file.
class Cursor {
 public:
  explicit Cursor(const MappedFile& file) : file_(file), header_(file.text().substr(0, max_header_bytes)) {}

  const std::string& file_name() const { return file_.name(); }
  uint64_t position() const { return position_; }

  std::string_view take(uint64_t count, uint64_t bytes_each = 1) {
    if (count > (header_.size() - position_) / bytes_each) {
      if (header_.size() == max_header_bytes) {
        fail(NYBBLE_BAD_FILE, "{} is damaged, or its header passes the limit of 256 MiB", file_name());
      }
      fail(NYBBLE_BAD_FILE, "{} is truncated or damaged: its {} bytes end inside its header", file_name(),
           header_.size());
    }
    const std::string_view taken = header_.substr(position_, count * bytes_each);
    position_ += taken.size();
    return taken;
  }

  template <class Number>
  Number number() {
    return load_unaligned<Number>(take(sizeof(Number)).data());
  }

  std::string_view string() { return take(number<uint64_t>()); }

  void skip_values(uint32_t type, uint64_t count, int nesting = 0) {
    if (type >= value_bytes.size()) fail(NYBBLE_BAD_FILE, "{} has a setting of unknown type {}", file_name(), type);
    if (nesting > max_array_nesting) {
      fail(NYBBLE_BAD_FILE, "{} nests arrays more than {} deep", file_name(), max_array_nesting);
    }
    if (type == string_value) {
      for (uint64_t i = 0; i < count; ++i) string();
    } else if (type == array_value) {
      for (uint64_t i = 0; i < count; ++i) {
        const auto element_type = number<uint32_t>();
        skip_values(element_type, number<uint64_t>(), nesting + 1);
      }
    } else {
      take(count, value_bytes[type]);
    }
  }

 private:
  const MappedFile& file_;
  std::string_view header_;
  uint64_t position_ = 0;
};

void check_version(Cursor& cursor) {
  const auto version = cursor.number<uint32_t>();
  if (version == 2 || version == 3) return;
  const bool big_endian = version != 0 && version % 0x10000 == 0;
  fail(NYBBLE_UNSUPPORTED, "{} is {}; nybble reads little-endian GGUF of versions 2 and 3", cursor.file_name(),
       big_endian ? "big-endian" : fmt::format("GGUF version {}", version));
}

struct Settings {
  uint64_t alignment = 32;
  int part = 0;
  int parts = 1;
  Metadata keys;
};

Settings read_settings(Cursor& cursor, uint64_t count) {
  Settings settings;
  for (uint64_t i = 0; i < count; ++i) {
    const std::string_view key = cursor.string();
    const auto type = cursor.number<uint32_t>();
    if (i == max_keys) fail(NYBBLE_BAD_FILE, "{} has more than {} settings", cursor.file_name(), max_keys);
    settings.keys.emplace(key, "");
    if (key == "general.alignment") {
      settings.alignment = type == u32_value ? cursor.number<uint32_t>() : 0;
      if (settings.alignment == 0) {
        fail(NYBBLE_BAD_FILE, "general.alignment in {} is not a positive 32-bit number", cursor.file_name());
      }
    } else if (key == "split.no" && type == u16_value) {
      settings.part = cursor.number<uint16_t>();
    } else if (key == "split.count" && type == u16_value) {
      settings.parts = cursor.number<uint16_t>();
    } else {
      cursor.skip_values(type, 1);
    }
  }
  return settings;
}

// A tensor of an unknown type has no known size, but harms no other, since each has its own offset.
void set_type(Tensor& tensor, uint32_t id) {
  const auto* type = std::ranges::find(tensor_types, id, &TensorType::id);
  if (type == tensor_types.end()) {
    const bool retired = std::ranges::count(retired_tensor_types, id) != 0;
    tensor.type = fmt::format("{} type {}", retired ? "retired" : "unknown", id);
    tensor.in_blocks = true;
    return;
  }
  tensor.type = type->name;
  tensor.in_blocks = type->block_weights > 1;
  tensor.bytes = tensor.elements() / type->block_weights * type->block_bytes;
  if (const int64_t width = tensor.shape.empty() ? 1 : tensor.shape.back(); width % type->block_weights != 0) {
    tensor.problem = Error(NYBBLE_BAD_FILE, fmt::format("tensor '{}' has rows of {}, but {} comes in blocks of {}",
                                                        tensor.name, width, type->name, type->block_weights));
  }
}

struct Record {
  Tensor tensor;
  uint64_t offset;  // from the start of the data
};

Record read_record(Cursor& cursor, const std::shared_ptr<const MappedFile>& file) {
  Tensor tensor{.name = std::string(cursor.string()), .file = file};
  for (auto rank = cursor.number<uint32_t>(); rank > 0; --rank) tensor.add_dimension(cursor.number<uint64_t>());
  std::ranges::reverse(tensor.shape);
  set_type(tensor, cursor.number<uint32_t>());
  const auto offset = cursor.number<uint64_t>();
  return {std::move(tensor), offset};
}

}  // namespace

bool is_gguf(const MappedFile& file) { return file.text().starts_with("GGUF"); }

GgufFile read_gguf(const std::shared_ptr<const MappedFile>& file) {
  if (!is_gguf(*file)) fail(NYBBLE_BAD_FILE, "{} is not a GGUF file: it does not start with \"GGUF\"", file->name());
  Cursor cursor(*file);
  cursor.take(4);
  check_version(cursor);
  const auto count = cursor.number<uint64_t>();
  if (count > max_tensors) {
    fail(NYBBLE_BAD_FILE, "{} has {} tensors; the limit is {}", file->name(), count, max_tensors);
  }
  Settings settings = read_settings(cursor, cursor.number<uint64_t>());

  std::vector<Record> records;
  while (records.size() < count) records.push_back(read_record(cursor, file));

  Tensors tensors;
  const uint64_t data_start = round_up(cursor.position(), settings.alignment);
  for (auto& [tensor, offset] : records) {
    if (!tensor.problem) tensor.locate(data_start, offset);
    add_tensor(tensors, std::move(tensor));
  }
  return {std::move(tensors), std::move(settings.keys), settings.part, settings.parts};
}

}  // namespace nybble::impl::formats
