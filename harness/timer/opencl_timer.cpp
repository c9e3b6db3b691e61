// OpenCL 1.2 has no graphs, so the time of a short call is the host's cost of launching it.
#include "harness/device_array.hpp"
#include "harness/opencl_queue.hpp"
#include "harness/timer/timer.hpp"

namespace nybble::harness {
namespace {

class OpenClTimer final : public Timer {
 public:
  explicit OpenClTimer(const Device& device) : device_(device), queue_(device) {}

  bool has_launch_modes() const override { return false; }
  void* stream() const override { return queue_.handle(); }
  void wait() override { queue_.wait(); }

  void copy(const Memory& to, const Memory& from) override { queue_.copy(to, from); }
  void plain_read(const Memory& memory, bool /*overlap_launches*/) override { queue_.plain_read(memory); }

  DenseProduct* dense_product() override { return nullptr; }

  // Without a dense product there is only ever one.
  std::vector<double> seconds_per_run(const std::vector<TimedWork>& works) override {
    const TimedWork& work = works.at(0);
    for (const View& view : work.outputs) {
      const Memory output = memory_of(view);
      const Buffer poison = poisoned_buffer(device_, output.bytes);
      queue_.copy(output, {poison.data(), poison.bytes()});
      queue_.wait();
    }
    return queue_.seconds_per_call({[&] { work.run(); }});
  }

 private:
  Device device_;
  OpenClQueue queue_;
};

}  // namespace

std::unique_ptr<Timer> make_opencl_timer(const Device& device) { return std::make_unique<OpenClTimer>(device); }

}  // namespace nybble::harness
