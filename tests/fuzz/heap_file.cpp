// Takes the place of mapped_file.cpp. ASan sees a read just past the end of a heap block, but not of a mapped file.
#include <cstring>

#include "core/error.hpp"
#include "formats/mapped_file.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::impl::formats {

MappedFile::MappedFile(const std::filesystem::path& path) : name_(path.string()) {
  if (!is_regular_file(path)) fail(NYBBLE_NOT_FOUND, "cannot read {}", name_);
  const std::string bytes = test::read_file(path);
  size_ = bytes.size();
  address_ = std::memcpy(operator new(size_), bytes.data(), size_);
}

MappedFile::~MappedFile() { operator delete(address_); }

}  // namespace nybble::impl::formats
