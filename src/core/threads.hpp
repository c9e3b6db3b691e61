#pragma once

#include <nybble/types.h>

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace nybble::impl {

// The caller's parallel-for, or OpenMP.
struct Threads {
  nybble_parallel_for parallel_for = nullptr;
  void* context = nullptr;
  int64_t count = 0;  // 0: no limit of our own

  // The most that run at once.
  int64_t workers() const;

  // Calls body(i) for each i below `tasks`. If tasks throw, one of their exceptions is rethrown here.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) const {
    run(
        tasks, [](const void* erased, int64_t index) { (*static_cast<const Body*>(erased))(index); }, &body);
  }

  // Calls body(i) for each i below `items`, with enough of them to a task to be worth waking a thread.
  template <class Body>
  void for_each(int64_t items, int64_t work_per_item, const Body& body) const {
    constexpr int64_t work_per_task = 1 << 18;
    const int64_t batch = ceil_div(work_per_task, std::max<int64_t>(work_per_item, 1));
    for_each(ceil_div(items, batch), [&](int64_t task) {
      for (int64_t i = task * batch; i < std::min(items, (task + 1) * batch); ++i) body(i);
    });
  }

 private:
  void run(int64_t tasks, void (*call)(const void*, int64_t), const void* body) const;
};

}  // namespace nybble::impl
