#pragma once

#include <filesystem>

namespace nybble::cli {

// A folder that appears whole or not at all: it is filled beside its place, and renamed by `commit`. One that exists
// may be a mount point or someone's current folder, and has its own owner and mode. So it stays, and the files move
// into it.
//
// While it lives, a signal to stop is held back. The job notices it in `stop_if_interrupted`, and it takes effect once
// the destructor has cleaned up.
class OutputFolder {
 public:
  // Refuses a path that exists, unless it is an empty folder.
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // Where the files go until the commit.
  const std::filesystem::path& partial() const { return partial_; }

  void stop_if_interrupted() const;
  void commit();

 private:
  void move_files_in() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  bool existed_;
};

}  // namespace nybble::cli
