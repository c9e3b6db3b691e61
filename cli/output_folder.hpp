#pragma once

#include <filesystem>

namespace nybble::cli {

// A folder that appears whole or not at all: it is filled beside its place, and renamed by `commit`.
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
  std::filesystem::path path_;
  std::filesystem::path partial_;
};

}  // namespace nybble::cli
