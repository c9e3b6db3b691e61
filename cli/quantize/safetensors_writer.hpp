#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "output_file.hpp"

namespace nybble::cli {

// The header comes first in the file, so all tensors are declared at once. They are then written in any order.
class SafetensorsWriter {
 public:
  struct Record {
    std::string name;
    std::string type;
    std::vector<int64_t> shape;
    uint64_t bytes;
  };

  SafetensorsWriter(const std::filesystem::path& path, std::vector<Record> records);

  // Adds to what has been written of a tensor.
  void append(const std::string& name, const void* data, uint64_t bytes);
  // Fills the next of its equal parts, or all of it.
  void append_part(const std::string& name, const void* data, uint64_t parts) {
    append(name, data, extents_.at(name).bytes / parts);
  }

  void commit() { file_.commit(); }

 private:
  struct Extent {
    uint64_t offset;  // of what is still to be written
    uint64_t bytes;
  };

  OutputFile file_;
  uint64_t data_start_ = 0;
  std::map<std::string, Extent> extents_;
};

}  // namespace nybble::cli
