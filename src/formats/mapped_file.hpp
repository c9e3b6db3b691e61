#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace nybble::impl::formats {

// A whole file, read-only. Its pages are the system's cache and not the process's own memory.
class MappedFile {
 public:
  // Refuses what only stands in for a file: an empty one, or a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::string& name() const { return name_; }
  std::span<const uint8_t> bytes() const { return {static_cast<const uint8_t*>(address_), size_}; }
  std::string_view text() const { return {static_cast<const char*>(address_), size_}; }

 private:
  std::string name_;
  void* address_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nybble::impl::formats
