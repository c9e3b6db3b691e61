#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace nybble::cli {

// A file that appears whole or not at all: it is written beside its place, and renamed by `commit`.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(const void* data, size_t bytes);
  void seek(uint64_t position) { position_ = position; }
  void commit();

 private:
  [[noreturn]] void fail_with(int error) const;

  std::filesystem::path path_;
  std::string partial_path_;
  int descriptor_ = -1;
  uint64_t position_ = 0;
};

// A hidden name of its own, from which a rename to `path` cannot cross file systems.
std::filesystem::path partial_path_beside(const std::filesystem::path& path);

}  // namespace nybble::cli
