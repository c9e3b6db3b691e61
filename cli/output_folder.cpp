#include "output_folder.hpp"

#include <atomic>
#include <csignal>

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

}  // namespace

OutputFolder::OutputFolder(const fs::path& path) : path_(fs::weakly_canonical(fs::absolute(path))) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  if (fs::exists(path_) && !(fs::is_directory(path_) && fs::is_empty(path_))) {
    fail("{} already exists; name a new or empty folder", path.string());
  }
  partial_ = partial_path_beside(path_);
  handle_stop_signals(hold);
  std::error_code error;
  if (!fs::create_directory(partial_, error)) fail("cannot write {}: {}", path.string(), error.message());
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);  // already gone after a commit
  handle_stop_signals(SIG_DFL);
  if (held_signal != 0) static_cast<void>(std::raise(held_signal));
}

void OutputFolder::stop_if_interrupted() const {
  if (held_signal != 0) fail("interrupted; {} was not written", path_.string());
}

void OutputFolder::commit() {
  stop_if_interrupted();
  std::error_code error;
  fs::rename(partial_, path_, error);
  if (error) fail("cannot write {}: {}", path_.string(), error.message());
}

}  // namespace nybble::cli
