#include "quantize/safetensors_writer.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <numeric>

#include "error.hpp"

namespace nybble::cli {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<Record> records) : file_(path) {
  // The format allows no gaps, and readers that map it want aligned elements. This order gives both.
  constexpr uint64_t alignment = 8;
  std::ranges::stable_sort(records, std::greater(),
                           [=](const Record& record) { return std::gcd(record.bytes, alignment); });

  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  uint64_t end = 0;
  for (const auto& [name, type, shape, bytes] : records) {
    if (!extents_.emplace(name, Extent{end, bytes}).second) fail("the model already has a tensor named {}", name);
    header[name] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
    end += bytes;
  }
  std::string text = header.dump();
  text.append(alignment - text.size() % alignment, ' ');
  const uint64_t length = text.size();
  file_.write(&length, sizeof length);
  file_.write(text.data(), length);
  data_start_ = sizeof length + length;
}

void SafetensorsWriter::append(const std::string& name, const void* data, uint64_t bytes) {
  uint64_t& offset = extents_.at(name).offset;
  file_.seek(data_start_ + offset);
  file_.write(data, bytes);
  offset += bytes;
}

}  // namespace nybble::cli
