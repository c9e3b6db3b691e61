#include "formats/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.hpp"

namespace nybble::impl::formats {
namespace {

[[noreturn]] void fail_with_errno(const std::string& name) {
  const int code = errno;
  const nybble_status status = code == ENOENT   ? NYBBLE_NOT_FOUND
                               : code == ENOMEM ? NYBBLE_OUT_OF_MEMORY
                                                : NYBBLE_BAD_FILE;
  fail(status, "cannot read {}: {}", name, std::generic_category().message(code));
}

struct OpenFile {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit OpenFile(const std::string& name) : descriptor(open(name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor < 0) fail_with_errno(name);
  }
  ~OpenFile() { close(descriptor); }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  int descriptor;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : name_(path.string()) {
  const OpenFile file(name_);
  struct stat status {};
  if (fstat(file.descriptor, &status) != 0) fail_with_errno(name_);
  if (!S_ISREG(status.st_mode)) fail(NYBBLE_BAD_FILE, "{} is not a regular file", name_);
  if (status.st_size == 0) fail(NYBBLE_BAD_FILE, "{} is empty; its download may not have finished", name_);

  size_ = status.st_size;
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (address_ == MAP_FAILED) fail_with_errno(name_);
  if (text().starts_with("version https://git-lfs")) {
    munmap(address_, size_);
    fail(NYBBLE_BAD_FILE, "{} is a Git LFS pointer and not the file itself; fetch that with `git lfs pull`", name_);
  }
}

MappedFile::~MappedFile() { munmap(address_, size_); }

}  // namespace nybble::impl::formats
