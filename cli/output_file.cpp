#include "output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "error.hpp"

namespace nybble::cli {

namespace fs = std::filesystem;

fs::path partial_path_beside(const fs::path& path) {
  return path.parent_path() / fmt::format(".nybble-{:08x}.partial", std::random_device()());
}

OutputFile::OutputFile(const fs::path& path) : path_(path) {
  // A rename would put a plain file in the place of a device, or of a link.
  const fs::file_status earlier = fs::status(path);
  if (fs::exists(earlier) && !fs::is_regular_file(earlier)) {
    fail("cannot write {}: it is not a regular file", path.string());
  }
  while (fs::is_symlink(path_)) path_ = path_.parent_path() / fs::read_symlink(path_);
  partial_path_ = partial_path_beside(path_);
  descriptor_ = open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_with(errno);
  if (fs::exists(earlier)) fchmod(descriptor_, static_cast<mode_t>(earlier.permissions()));
}

OutputFile::~OutputFile() {
  close(descriptor_);
  unlink(partial_path_.c_str());  // already gone after a commit
}

void OutputFile::write(const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t written =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, static_cast<off_t>(position_));
    if (written < 0) fail_with(errno);
    done += written;
    position_ += written;
  }
}

void OutputFile::commit() {
  if (fsync(descriptor_) != 0 || std::rename(partial_path_.c_str(), path_.c_str()) != 0) fail_with(errno);
}

void OutputFile::fail_with(int error) const {
  fail("cannot write {}: {}", path_.string(), std::generic_category().message(error));
}

}  // namespace nybble::cli
