#include "bench/measure.hpp"

#include <fmt/core.h>
#include <nybble/unstable.hpp>

#include <map>

#include "bench/output_check.hpp"
#include "harness/device_array.hpp"
#include "harness/matrix_bytes.hpp"
#include "harness/random.hpp"
#include "harness/timer/rotation.hpp"
#include "harness/timing.hpp"

namespace nybble::cli {
namespace {

class MatrixBench {
 public:
  MatrixBench(const Workload& workload, const QuantizedMatrix& matrix, const BenchSettings& settings,
              const Device& device, Timer& timer)
      : workload_(workload),
        settings_(settings),
        device_(device),
        timer_(timer),
        bytes_(harness::weight_bytes(matrix)),
        rotation_(pack(matrix, device), bytes_, timer),
        check_(matrix) {
    if (settings.plan) rotation_.force(*settings.plan);
    for (const Launch launch : settings.launches) read_seconds_[launch] = time_plain_read(launch);
    if (!settings.without_cublas && timer.dense_product() != nullptr) {
      dense_.emplace(rotation_.next(), settings.dtype, timer);
    }
  }

  void measure_batch(int64_t batch, std::vector<Measurement>& results) {
    constexpr uint64_t seed = 2;
    const auto [n, k] = workload_.shape;
    const harness::HostArray host_x = harness::gaussian(settings_.dtype, batch, k, seed);
    const harness::DeviceArray x(device_, host_x);
    const harness::DeviceArray y(device_, settings_.dtype, batch, n);
    const Buffer scratch = harness::poisoned_buffer(device_, scratch_bytes(rotation_.next(), batch));
    MatmulOptions options = options_of(settings_, timer_, scratch);
    const auto call = [&] { matmul(x.view(), rotation_.next(), y.view(), options); };

    Measurement result;
    result.workload = &workload_;
    result.batch = batch;
    result.rotated_bytes = rotation_.size() * bytes_;
    result.time_first_calls(call, timer_);

    const double operations = 2 * static_cast<double>(batch) * static_cast<double>(n * k);
    const harness::DeviceArray dense_y(device_, settings_.dtype, dense_ ? batch : 1, n);
    const auto dense_call = [&] { timer_.dense_product()->multiply(x.view(), dense_->next(), dense_y.view()); };
    for (const Launch launch : settings_.launches) {
      options.overlap_launches = launch != Launch::serial;
      options.blob_unchanged = launch != Launch::rewritable;
      std::vector<harness::TimedWork> works{{call, rotation_.size(), launch, y.view()}};
      if (dense_) works.push_back({dense_call, dense_->size(), launch, dense_y.view()});
      const std::vector<double> seconds = timer_.seconds_per_call(works);
      result.launch = launch;
      result.speed = {seconds[0], read_seconds_.at(launch), bytes_, operations, dense_ ? seconds[1] : 0};
      result.accuracy = check_.measure(host_x, y.read(timer_.stream()), options);
      if (dense_)
        result.cublas_error = check_.measure(host_x, dense_y.read(timer_.stream()), {.batch_invariant = true}).error;
      result.plan = unstable::plan(x.view(), rotation_.next(), y.view(), options);
      results.push_back(result);
    }
  }

 private:
  double time_plain_read(Launch launch) {
    const auto read = [&] {
      const Memory blob = rotation_.next().blob();
      timer_.plain_read({blob.data, bytes_, blob.offset}, launch != Launch::serial);
    };
    return timer_.seconds_per_call({{read, rotation_.size(), launch}}).front();
  }

  const Workload& workload_;
  const BenchSettings& settings_;
  const Device& device_;
  Timer& timer_;
  size_t bytes_;
  harness::Rotation rotation_;
  std::optional<harness::DenseRotation> dense_;
  OutputCheck check_;
  std::map<Launch, double> read_seconds_;
};

}  // namespace

void Measurement::time_first_calls(const std::function<void()>& call, Timer& timer) {
  first_call_seconds = harness::host_seconds(call);
  timer.wait();
  second_call_seconds = harness::host_seconds(call);
}

MatmulOptions options_of(const BenchSettings& settings, const Timer& timer, const Buffer& scratch) {
  return {.stream = timer.stream(),
          .scratch = {scratch.data(), scratch.bytes()},
          .batch_invariant = settings.batch_invariant,
          .activations = settings.activations};
}

std::vector<Measurement> measure(const Workload& workload, const BenchSettings& settings, const Device& device,
                                 Timer& timer, Progress& progress) {
  const auto [n, k] = workload.shape;
  progress.begin_step(fmt::format("{}x{}: preparing the weights", n, k));
  MatrixBench bench(workload, workload.load(), settings, device, timer);
  std::vector<Measurement> results;
  for (const int64_t batch : settings.batches) {
    progress.begin_step(fmt::format("{}x{}: timing batch {}", n, k, batch));
    bench.measure_batch(batch, results);
  }
  return results;
}

}  // namespace nybble::cli
