// Times each call by the host's clock.
#include <omp.h>

#include <cstring>

#include "harness/device_array.hpp"
#include "harness/plain_read.hpp"
#include "harness/timer/timer.hpp"
#include "harness/timing.hpp"

namespace nybble::harness {
namespace {

constexpr double target_seconds = 0.2;
constexpr size_t min_calls = 3;
constexpr size_t max_calls = 200;

class CpuTimer final : public Timer {
 public:
  bool has_launch_modes() const override { return false; }
  void* stream() const override { return nullptr; }
  void wait() override {}

  void copy(const Memory& to, const Memory& from) override {
    std::memcpy(address_of(to), address_of(from), from.bytes);
  }

  void plain_read(const Memory& memory, bool /*overlap_launches*/) override {
    harness::plain_read(address_of(memory), memory.bytes, omp_get_max_threads());
  }

  DenseProduct* dense_product() override { return nullptr; }

  // Without a dense product there is only ever one.
  std::vector<double> seconds_per_run(const std::vector<TimedWork>& works) override {
    const TimedWork& work = works.at(0);
    work.run();
    for (const View& view : work.outputs) {
      const Memory output = memory_of(view);
      std::memset(address_of(output), static_cast<int>(poison), output.bytes);
    }

    std::vector<double> samples;
    double elapsed = 0;
    while (samples.size() < min_calls || (elapsed < target_seconds && samples.size() < max_calls)) {
      samples.push_back(host_seconds([&] { work.run(); }));
      elapsed += samples.back();
    }
    return {median(samples)};
  }
};

}  // namespace

std::unique_ptr<Timer> make_cpu_timer() { return std::make_unique<CpuTimer>(); }

}  // namespace nybble::harness
