#include "core/threads.hpp"

#include <omp.h>

#include <atomic>
#include <exception>

#include "core/cpu_quota.hpp"
#include "core/forked.hpp"

namespace nybble::impl {
namespace {

struct Job {
  void (*call)(const void*, int64_t);
  const void* body;
  int64_t tasks;
  std::atomic<int64_t> next_task = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;
};

// Each worker takes tasks until none is left. No exception may cross the caller's parallel-for or OpenMP.
void work(void* argument, int64_t /*worker*/) noexcept {
  Job& job = *static_cast<Job*>(argument);
  try {
    for (int64_t task = job.next_task++; task < job.tasks && !job.failed; task = job.next_task++) {
      job.call(job.body, task);
    }
  } catch (...) {
    if (!job.failed.exchange(true)) job.failure = std::current_exception();
  }
}

// The whole team, even for fewer tasks: GCC's runtime ends the threads that a team leaves out, and starts them anew.
void work_in_team(Job& job, int64_t team) {
#pragma omp parallel num_threads(team)
  work(&job, 0);
}

}  // namespace

// OpenMP counts the processors that the process may use, but not the share of their time that it gets.
int64_t Threads::workers() const {
  constexpr int64_t max_workers = 1024;
  static const int64_t quota = cpu_quota("/").value_or(max_workers);
  return std::min(count > 0 ? count : std::min<int64_t>(omp_get_max_threads(), quota), max_workers);
}

void Threads::run(int64_t tasks, void (*call)(const void*, int64_t), const void* body) const {
  Job job{call, body, tasks};
  const int64_t workers = std::min(tasks, this->workers());
  if (workers <= 1) {
    work(&job, 0);
  } else if (parallel_for != nullptr) {
    parallel_for(context, workers, work, &job);
  } else if (is_forked_thread()) {
    run_on_stand_in([&job, team = this->workers()] { work_in_team(job, team); });
  } else {
    work_in_team(job, this->workers());
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace nybble::impl
