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

using harness::Rotation;
using harness::TimedWork;

struct Weights {
  size_t bytes;
  Rotation rotation;
  OutputCheck check;
  std::optional<harness::DenseRotation> dense = {};
};

// What one product reads and writes at one batch.
struct Operands {
  Operands(const Device& device, DType dtype, int64_t batch, const Shape& shape, bool has_dense)
      : host_x(harness::gaussian(dtype, batch, shape.k, 2)),
        x(device, host_x),
        y(device, dtype, batch, shape.n),
        dense_y(device, dtype, has_dense ? batch : 1, shape.n) {}

  harness::HostArray host_x;
  harness::DeviceArray x;
  harness::DeviceArray y;
  harness::DeviceArray dense_y;
};

// Times one product, or several in their order.
class ProductsBench {
 public:
  ProductsBench(std::span<const Workload> workloads, const BenchSettings& settings, const Device& device, Timer& timer)
      : workloads_(workloads),
        settings_(settings),
        device_(device),
        timer_(timer),
        has_dense_(!settings.without_cublas && timer.dense_product() != nullptr) {
    std::vector<QuantizedMatrix> matrices;
    for (const Workload& workload : workloads) {
      bytes_ += harness::weight_bytes(matrices.emplace_back(workload.load()));
      elements_ += workload.shape.n * workload.shape.k;
    }
    for (const QuantizedMatrix& matrix : matrices) add(matrix);
    for (const Launch launch : settings.launches) read_seconds_[launch] = time_plain_read(launch);
  }

  void measure_batch(int64_t batch, std::vector<Measurement>& results) {
    std::vector<Operands> operands;
    size_t most_scratch = 0;
    for (size_t i = 0; i < weights_.size(); ++i) {
      operands.emplace_back(device_, settings_.dtype, batch, workloads_[i].shape, has_dense_);
      most_scratch = std::max(
          most_scratch, scratch_bytes(weights_[i].rotation.next(), batch, {.activations = settings_.activations}));
    }
    const Buffer scratch = harness::poisoned_buffer(device_, most_scratch);
    MatmulOptions options = options_of(settings_, timer_, scratch);
    std::vector<TimedWork> works{own_work(operands, options)};
    if (has_dense_) works.push_back(dense_work(operands));

    Measurement result;
    result.is_layer = workloads_.size() > 1;
    result.batch = batch;
    for (const Weights& w : weights_) result.rotated_bytes += w.rotation.size() * w.bytes;
    result.time_first_calls(works.front().calls.front(), timer_);
    for (const Launch launch : settings_.launches) {
      options.overlap_launches = launch != Launch::serial;
      options.blob_unchanged = launch != Launch::rewritable;
      for (TimedWork& work : works) work.launch = launch;
      const std::vector<double> seconds = timer_.seconds_per_run(works);
      const double operations = 2 * static_cast<double>(batch) * static_cast<double>(elements_);
      result.launch = launch;
      result.speed = {seconds[0], read_seconds_.at(launch), bytes_, operations, has_dense_ ? seconds[1] : 0};
      check(operands, options, result);
      results.push_back(result);
    }
  }

 private:
  void add(const QuantizedMatrix& matrix) {
    const size_t bytes = harness::weight_bytes(matrix);
    weights_.push_back(
        {bytes, {pack(matrix, device_), bytes, timer_, Rotation::usual.share(bytes, bytes_)}, OutputCheck(matrix)});
    Weights& w = weights_.back();
    if (settings_.plan) w.rotation.force(*settings_.plan);
    if (!has_dense_) return;
    const size_t size = size_of(settings_.dtype);
    w.dense.emplace(w.rotation.next(), settings_.dtype, timer_,
                    Rotation::usual.share(matrix.n() * matrix.k() * size, elements_ * size));
  }

  TimedWork own_work(const std::vector<Operands>& operands, const MatmulOptions& options) {
    TimedWork work{.calls = {}, .copies = weights_.front().rotation.size()};
    for (size_t i = 0; i < weights_.size(); ++i) {
      work.calls.emplace_back([&own = operands[i], &w = weights_[i].rotation, &options] {
        matmul(own.x.view(), w.next(), own.y.view(), options);
      });
      work.outputs.push_back(operands[i].y.view());
    }
    return work;
  }

  TimedWork dense_work(const std::vector<Operands>& operands) {
    TimedWork work{.calls = {}, .copies = weights_.front().dense->size()};
    for (size_t i = 0; i < weights_.size(); ++i) {
      work.calls.emplace_back([this, &own = operands[i], &w = *weights_[i].dense] {
        timer_.dense_product()->multiply(own.x.view(), w.next(), own.dense_y.view());
      });
      work.outputs.push_back(operands[i].dense_y.view());
    }
    return work;
  }

  // Of the first product that is wrong, or else of the last.
  void check(const std::vector<Operands>& operands, const MatmulOptions& options, Measurement& result) {
    for (size_t i = 0; i < weights_.size(); ++i) {
      const Operands& own = operands[i];
      Weights& w = weights_[i];
      result.workload = &workloads_[i];
      result.plan = unstable::plan(own.x.view(), w.rotation.next(), own.y.view(), options);
      result.accuracy = w.check.measure(own.host_x, own.y.read(timer_.stream()), options);
      if (has_dense_) {
        result.cublas_error =
            w.check.measure(own.host_x, own.dense_y.read(timer_.stream()), {.batch_invariant = true}).error;
      }
      if (!result.accuracy.kept()) return;
    }
  }

  double time_plain_read(Launch launch) {
    TimedWork work{.calls = {}, .copies = weights_.front().rotation.size(), .launch = launch};
    for (Weights& w : weights_) {
      work.calls.emplace_back([&] {
        const Memory blob = w.rotation.next().blob();
        timer_.plain_read({blob.data, w.bytes, blob.offset}, launch != Launch::serial);
      });
    }
    return timer_.seconds_per_run({work}).front();
  }

  std::span<const Workload> workloads_;
  const BenchSettings& settings_;
  const Device& device_;
  Timer& timer_;
  bool has_dense_;
  size_t bytes_ = 0;
  int64_t elements_ = 0;
  std::vector<Weights> weights_;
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

std::vector<Measurement> measure(std::span<const Workload> workloads, const BenchSettings& settings,
                                 const Device& device, Timer& timer, Progress& progress) {
  const Workload& first = workloads.front();
  const std::string name =
      workloads.size() > 1 ? std::string(first.model->name) : fmt::format("{}x{}", first.shape.n, first.shape.k);
  progress.begin_step(fmt::format("{}: preparing the weights", name));
  ProductsBench bench(workloads, settings, device, timer);
  std::vector<Measurement> results;
  for (const int64_t batch : settings.batches) {
    progress.begin_step(fmt::format("{}: timing batch {}", name, batch));
    bench.measure_batch(batch, results);
  }
  return results;
}

}  // namespace nybble::cli
