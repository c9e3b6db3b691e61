#include "output_folder.hpp"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <vector>

#include "error.hpp"
#include "output_file.hpp"

namespace nybble::cli {
namespace {

namespace fs = std::filesystem;

std::atomic<int> held_signal = 0;

void hold(int signal) { held_signal = signal; }

// One that the caller ignores, as nohup does, stays ignored.
void handle_stop_signals(void (*handler)(int)) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, handler) == SIG_IGN) static_cast<void>(std::signal(signal, SIG_IGN));
  }
}

// A new file system has its lost+found.
bool is_empty_folder(const fs::path& path) {
  return fs::is_directory(path) && std::ranges::all_of(fs::directory_iterator(path), [](const fs::path& entry) {
           return entry.filename() == "lost+found";
         });
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& path)
    : path_(fs::weakly_canonical(fs::absolute(path))), existed_(fs::exists(path_)) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  if (existed_ && !is_empty_folder(path_)) fail("{} already exists; name a new or empty folder", path.string());
  partial_ = partial_path_beside(existed_ ? path_ / "config.json" : path_);
  handle_stop_signals(hold);
  std::error_code error;
  if (!fs::create_directory(partial_, error)) fail("cannot write {}: {}", path.string(), error.message());
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);  // gone or empty after a commit
  handle_stop_signals(SIG_DFL);
  if (held_signal != 0) static_cast<void>(std::raise(held_signal));
}

void OutputFolder::stop_if_interrupted() const {
  if (held_signal != 0) fail("interrupted; {} was not written", path_.string());
}

void OutputFolder::commit() {
  stop_if_interrupted();
  try {
    existed_ ? move_files_in() : fs::rename(partial_, path_);
  } catch (const fs::filesystem_error& error) {
    fail("cannot write {}: {}", path_.string(), error.code().message());
  }
}

void OutputFolder::move_files_in() const {
  const std::vector<fs::path> files(fs::directory_iterator(partial_), {});
  for (const fs::path& file : files) {
    if (!fs::exists(path_ / file.filename())) continue;
    fail("{} has appeared in {} meanwhile; nothing was written", file.filename().string(), path_.string());
  }
  for (size_t moved = 0; moved < files.size(); ++moved) {
    try {
      fs::rename(files[moved], path_ / files[moved].filename());
    } catch (const fs::filesystem_error&) {
      while (moved > 0) fs::remove_all(path_ / files[--moved].filename());
      throw;
    }
  }
}

}  // namespace nybble::cli
