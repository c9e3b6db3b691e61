#include "harness/opencl_queue.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "harness/timing.hpp"

namespace nybble::harness {
namespace {

constexpr size_t loads_per_thread = 4;
constexpr const char* read_words_cl = R"(
kernel void read_words(global const uint4* restrict words, ulong first, ulong count, global uint* sink) {
  uint4 seen = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    seen ^= words[first + min((ulong)(get_group_id(0) * 4 + i) * get_local_size(0) + get_local_id(0), count - 1)];
  }
  // This hardly ever holds, but makes every load necessary.
  if ((seen.x ^ seen.y ^ seen.z ^ seen.w) == 0x9e3779b9) *sink = 1;
})";

constexpr double run_seconds = 10e-3;  // long enough that waiting for its end counts for nothing
constexpr double max_calls_per_run = 500;
constexpr size_t runs = 5;

}  // namespace

void require_success(cl_int status, const char* doing) {
  if (status != CL_SUCCESS) throw std::runtime_error(fmt::format("OpenCL failed while {}: error {}", doing, status));
}

OpenClQueue::OpenClQueue(const Device& device)
    : owner_(device),
      queue_(static_cast<cl_command_queue>(device.default_stream())),
      sink_(device, sizeof(cl_uint)),
      read_words_(build(read_words_cl, "read_words")) {
  require_success(cl().clGetDeviceInfo(this->device(), CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof read_threads_,
                                       &read_threads_, nullptr),
                  "asking about the device");
  read_threads_ = std::min<size_t>(read_threads_, 256);
}

void OpenClQueue::wait() const { require_success(cl().clFinish(queue_), "waiting for the queue"); }

void OpenClQueue::copy(const Memory& to, const Memory& from) const {
  require_success(cl().clEnqueueCopyBuffer(queue_, static_cast<cl_mem>(from.data), static_cast<cl_mem>(to.data),
                                           from.offset, to.offset, from.bytes, 0, nullptr, nullptr),
                  "copying on the device");
}

void OpenClQueue::plain_read(const Memory& memory) const {
  const cl_ulong first = memory.offset / sizeof(cl_uint4);
  const cl_ulong count = (memory.bytes + sizeof(cl_uint4) - 1) / sizeof(cl_uint4);
  const size_t group_words = read_threads_ * loads_per_thread;
  launch(read_words_.get(), (count + group_words - 1) / group_words, read_threads_, memory.data, first, count,
         sink_.data());
}

Owned<cl_kernel> OpenClQueue::build(const char* source, const char* name) const {
  cl_int status = CL_SUCCESS;
  const Owned<cl_program> program(cl().clCreateProgramWithSource(context(), 1, &source, nullptr, &status));
  require_success(status, "making a program");
  cl_device_id id = device();
  require_success(cl().clBuildProgram(program.get(), 1, &id, "-w", nullptr, nullptr), "building a program");
  Owned<cl_kernel> kernel(cl().clCreateKernel(program.get(), name, &status));
  require_success(status, "making a kernel");
  return kernel;
}

std::vector<double> OpenClQueue::seconds_per_call(const std::vector<std::function<void()>>& calls) const {
  std::vector<int64_t> counts;
  for (const auto& call : calls) {
    time_run(call, 1);
    counts.push_back(static_cast<int64_t>(std::clamp(run_seconds / time_run(call, 1), 1.0, max_calls_per_run)));
  }
  std::vector<std::vector<double>> samples(calls.size());
  for (size_t run = 0; run < runs; ++run) {
    for (size_t i = 0; i < calls.size(); ++i) samples[i].push_back(time_run(calls[i], counts[i]));
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

double OpenClQueue::time_run(const std::function<void()>& call, int64_t count) const {
  const auto run = [&] {
    for (int64_t i = 0; i < count; ++i) call();
    wait();
  };
  wait();
  return host_seconds(run) / static_cast<double>(count);
}

}  // namespace nybble::harness
