// Building kernels for one device in one context, each once.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "opencl/calls.hpp"
#include "opencl/plan.hpp"

namespace nybble::impl::opencl {

struct Argument {
  template <class Value>
  explicit Argument(const Value& value) : data(&value), bytes(sizeof(Value)) {}  // NOLINT(bugprone-sizeof-expression)

  const void* data;
  size_t bytes;
};

class Kernel {
 public:
  Kernel(cl_program program, const char* name, int threads);

  // A grid of work-groups. Any thread may call this.
  void launch(cl_command_queue queue, std::array<int64_t, 2> groups, std::span<const Argument> arguments) const;

  // Some drivers leave half of the compiling to the first launch, and PoCL compiles again for a wide grid. This calls
  // `launch_idle` once for each width.
  template <class Launch>
  void warm_up(int64_t width, const Launch& launch_idle) const {
    const std::lock_guard lock(warm_mutex_);
    if (warm_widths_.contains(width)) return;
    launch_idle();
    warm_widths_.insert(width);
  }

  bool fits_its_work_group(cl_device_id device) const;

  cl_kernel handle() const { return kernel_.get(); }

 private:
  Owned<cl_kernel> kernel_;
  size_t threads_;
  mutable std::mutex arguments_mutex_;  // they are state of the kernel until it is enqueued
  mutable std::mutex warm_mutex_;
  mutable std::set<int64_t> warm_widths_;
};

// All that a matrix needs.
struct Kernels {
  std::array<const Kernel*, 4> gemv;  // for 1, 2, 4 and 8 tokens
  const Kernel* gemm;
  const Kernel* dequantize;
  const Kernel* weigh_inputs;
  const Kernel* combine;
  bool fit_their_work_groups = true;
  bool have_their_sub_groups = true;
};

class Programs {
 public:
  Programs(cl_context context, cl_device_id device);

  // Those that the compiler grants when it is asked, the best first.
  std::vector<int> sub_group_sizes(int max_threads) const;

  // They live as long as this does.
  Kernels kernels_for(const Plan& plan, const Format& stored) const;

  // A failure carries the compiler's log.
  Owned<cl_program> build(const std::string& source, const std::string& options) const;

 private:
  struct Entry {
    Owned<cl_program> program;
    std::map<std::string, Kernel> kernels;
  };

  const Kernel& kernel(const char* source, const std::string& options, const char* name, int threads) const;
  std::string sub_group_options(int size) const;
  int sub_group_size(const Kernel& kernel, size_t threads) const;

  cl_context context_;
  cl_device_id device_;
  std::string device_options_;
  mutable std::mutex cache_mutex_;
  mutable std::map<std::pair<const char*, std::string>, Entry> cache_;  // by source and options
};

}  // namespace nybble::impl::opencl
