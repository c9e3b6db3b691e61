#include "core/forked.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <limits>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace nybble::impl {
namespace {

// The library may have been loaded only after the fork, which then no handler saw. Linux remembers it until an exec.
bool was_forked_before_loading() {
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream after_name(status.substr(status.rfind(')') + 1));
  constexpr int fields_before_flags = 6;
  for (int i = 0; i <= fields_before_flags; ++i) after_name.ignore(std::numeric_limits<std::streamsize>::max(), ' ');
  constexpr unsigned forked_without_exec = 0x40;
  unsigned flags = 0;
  after_name >> flags;
  return (flags & forked_without_exec) != 0;
}

const pid_t loading_process = getpid();

// It lives as long as the process, and so does its team.
class StandIn {
 public:
  StandIn() {
    std::thread([this] { serve(); }).detach();
  }

  bool is_in_this_process() const { return process_ == getpid(); }

  void run(const std::function<void()>& job) {
    std::unique_lock lock(mutex_);
    job_ = &job;
    changed_.notify_one();
    changed_.wait(lock, [this] { return job_ == nullptr; });
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; changed_.notify_one()) {
      changed_.wait(lock, [this] { return job_ != nullptr; });
      (*job_)();
      job_ = nullptr;
    }
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* job_ = nullptr;
};

}  // namespace

// Only the thread that forked survives in the child, where it is the first.
bool is_forked_thread() {
  static const bool loaded_in_a_child = was_forked_before_loading();
  const pid_t process = getpid();
  return (loaded_in_a_child || process != loading_process) && syscall(SYS_gettid) == process;
}

void run_on_stand_in(const std::function<void()>& job) {
  static StandIn* stand_in = nullptr;
  // One from a parent has lost its thread, and cannot even be destroyed.
  if (stand_in == nullptr || !stand_in->is_in_this_process()) stand_in = new StandIn;
  stand_in->run(job);
}

}  // namespace nybble::impl
