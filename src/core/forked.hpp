// OpenMP in a forked child. GCC's runtime keeps a team for each thread that has started one, and the thread that forks
// takes the record of its team along, but not the threads: it would wait for them for ever. Any library of the parent
// may have started that team. A new thread has none, and so can start its own.
#pragma once

#include <functional>

namespace nybble::impl {

// Whether this thread came through a fork.
bool is_forked_thread();

// For that thread: runs the job on another, and waits. The job must not throw.
void run_on_stand_in(const std::function<void()>& job);

}  // namespace nybble::impl
