// What timing needs of OpenCL beyond the library: copies, kernels of one's own, and a clock.
#pragma once

#include <nybble/packed.hpp>

#include <functional>
#include <vector>

#include "src/opencl/driver.hpp"

namespace nybble::harness {

using impl::opencl::cl;
using impl::opencl::Owned;

void require_success(cl_int status, const char* doing);

// The device's own queue. All but `wait` and `seconds_per_call` only start their work.
class OpenClQueue {
 public:
  explicit OpenClQueue(const Device& device);

  cl_command_queue handle() const { return queue_; }
  cl_context context() const { return property<cl_context>(CL_QUEUE_CONTEXT); }
  cl_device_id device() const { return property<cl_device_id>(CL_QUEUE_DEVICE); }

  void wait() const;
  void copy(const Memory& to, const Memory& from) const;

  // The limit: reads the bytes, and up to 15 more, and does nothing with them.
  void plain_read(const Memory& memory) const;

  Owned<cl_kernel> build(const char* source, const char* name) const;

  template <class... Arguments>
  void launch(cl_kernel kernel, size_t groups, size_t threads, const Arguments&... arguments) const {
    cl_uint index = 0;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a buffer is passed as its handle
    (require_success(cl().clSetKernelArg(kernel, index++, sizeof arguments, &arguments), "setting an argument"), ...);
    const size_t items = groups * threads;
    require_success(cl().clEnqueueNDRangeKernel(queue_, kernel, 1, nullptr, &items, &threads, 0, nullptr, nullptr),
                    "launching a kernel");
  }

  // The median of each, by the host's clock over runs of back-to-back calls. The runs take turns.
  std::vector<double> seconds_per_call(const std::vector<std::function<void()>>& calls) const;

 private:
  template <class Value>
  Value property(cl_command_queue_info what) const {
    Value value{};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the value is a handle
    require_success(cl().clGetCommandQueueInfo(queue_, what, sizeof value, &value, nullptr), "asking about a queue");
    return value;
  }
  double time_run(const std::function<void()>& call, int64_t count) const;

  Device owner_;
  cl_command_queue queue_;
  Buffer sink_;
  Owned<cl_kernel> read_words_;
  size_t read_threads_ = 0;
};

}  // namespace nybble::harness
