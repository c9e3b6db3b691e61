#pragma once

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
  void commit();

 private:
  [[noreturn]] void fail_with(int error) const;

  std::filesystem::path path_;
  std::string partial_path_;
  int descriptor_ = -1;
};

}  // namespace nybble::cli
