// All that benchmarking needs to know about a backend. `nybble bench` and `sweep_plans` take every figure through it.
#pragma once

#include <nybble/packed.hpp>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace nybble::harness {

// How calls follow each other on a GPU.
enum class Launch {
  chain,      // back to back, each free to start while the last one drains
  spaced,     // with a small elementwise kernel after each, whose time is included
  serial,     // back to back, without PDL
  rewritable  // as chain, but the weights are not declared unchanged
};

inline constexpr std::array launches{Launch::chain, Launch::spaced, Launch::serial, Launch::rewritable};

constexpr const char* name_of(Launch launch) {
  return std::array{"chain", "spaced", "serial", "rewritable"}.at(static_cast<size_t>(launch));
}

struct TimedWork {
  void run() const {
    for (const auto& call : calls) call();
  }

  // They are timed together. Each starts a product on the timer's stream, on the next copy of its weights.
  std::vector<std::function<void()>> calls;
  int64_t copies = 1;  // after this many runs the first copy comes round again
  Launch launch = Launch::chain;
  // Dense. They are filled with NaN after the warm-up, so that what they hold in the end came from a timed run.
  std::vector<View> outputs = {};
  // On CUDA, for sweeps of many plans: times only this many rotations, after one to warm up.
  std::optional<int64_t> rotations = {};
};

// A vendor's product with weights that are not quantized. All three views are dense and of one type.
class DenseProduct {
 public:
  virtual ~DenseProduct() = default;
  virtual void multiply(const View& x, const View& w, const View& y) = 0;
};

class Timer {
 public:
  virtual ~Timer() = default;

  // Without them, only Launch::chain has a meaning.
  virtual bool has_launch_modes() const = 0;
  virtual void* stream() const = 0;
  virtual void wait() = 0;

  // These two start work on the stream. A plain read may touch up to 15 bytes past its end.
  virtual void copy(const Memory& to, const Memory& from) = 0;
  virtual void plain_read(const Memory& memory, bool overlap_launches) = 0;

  // On the timer's stream. Null if this device has none installed.
  virtual DenseProduct* dense_product() = 0;

  // The median of each, after a warm-up. They take turns, so that they meet the same clocks and the same heat. The
  // work is complete on return.
  virtual std::vector<double> seconds_per_run(const std::vector<TimedWork>& works) = 0;
};

std::unique_ptr<Timer> make_timer(const Device& device);

std::unique_ptr<Timer> make_cpu_timer();
std::unique_ptr<Timer> make_cuda_timer(const Device& device);
std::unique_ptr<Timer> make_opencl_timer(const Device& device);

inline Memory memory_of(const View& dense) {
  return {const_cast<void*>(dense.data), dense.rows * dense.columns * size_of(dense.dtype), dense.offset};
}

// Where memory is a pointer, as it is not on OpenCL.
inline std::byte* address_of(const Memory& memory) { return static_cast<std::byte*>(memory.data) + memory.offset; }

}  // namespace nybble::harness
