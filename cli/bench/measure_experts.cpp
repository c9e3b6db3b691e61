#include "bench/measure_experts.hpp"

#include <fmt/core.h>
#include <nybble/unstable.hpp>

#include <limits>
#include <numeric>

#include "harness/device_array.hpp"
#include "harness/experts.hpp"
#include "harness/matrix_bytes.hpp"
#include "harness/random.hpp"
#include "harness/timer/rotation.hpp"

namespace nybble::cli {
namespace {

using harness::HostArray;
using harness::HostRouting;

// Calls take these in turn, as they do the copies of the weights.
constexpr int64_t routings = 12;

// One of a block's two products.
struct Stack {
  // The experts are windows of one matrix, a row apart.
  Stack(const Workload& workload, const Shape& shape, const std::optional<Gate>& gate, const Device& device,
        Timer& timer)
      : host(make_experts(workload, shape, gate)),
        expert_bytes(harness::weight_bytes(host.matrices.front())),
        rotation(pack_experts(host.matrices, device, {.gate = gate}), expert_bytes, timer) {
    if (host.bias) bias.emplace(device, *host.bias);
  }

  static harness::HostExperts make_experts(const Workload& workload, const Shape& shape,
                                           const std::optional<Gate>& gate) {
    const Model& model = *workload.model;
    const QuantizedMatrix all = workload.generate({shape.n + model.experts, shape.k});
    harness::HostExperts made{{}, gate};
    for (int64_t i = 0; i < model.experts; ++i) made.matrices.push_back(all.slice_n(i, i + shape.n));
    if (model.is_gpt_oss) made.bias = harness::gaussian(DType::bf16, model.experts, shape.n, 3);
    return made;
  }

  View bias_view() const { return bias ? bias->view() : View{}; }

  harness::HostExperts host;
  size_t expert_bytes;
  harness::Rotation rotation;
  std::optional<harness::DeviceArray> bias;
};

class BlockBench {
 public:
  BlockBench(const Workload& workload, const BenchSettings& settings, const Device& device, Timer& timer)
      : workload_(workload),
        model_(*workload.model),
        settings_(settings),
        device_(device),
        timer_(timer),
        gate_up_(workload, {2 * model_.intermediate, model_.hidden},
                 model_.is_gpt_oss ? Gate{GateRows::interleaved, GateActivation::clamped_swiglu} : Gate{}, device,
                 timer),
        down_(workload, {model_.hidden, model_.intermediate}, {}, device, timer) {
    if (settings.plan) {
      gate_up_.rotation.force(*settings.plan);
      down_.rotation.force(*settings.plan);
    }
  }

  void measure_batch(int64_t batch, harness::Spread spread, std::vector<Measurement>& results) {
    std::vector<HostRouting> host_routings;
    std::vector<harness::DeviceRouting> device_routings;
    std::vector<int64_t> touched;
    for (int64_t seed = 0; seed < routings; ++seed) {
      host_routings.push_back(harness::random_routing(batch, model_.choices, model_.experts, spread, seed));
      device_routings.emplace_back(device_, host_routings.back());
      touched.push_back(host_routings.back().experts_touched());
    }
    const HostArray host_x = harness::gaussian(settings_.dtype, batch, model_.hidden, 2);
    const harness::DeviceArray x(device_, host_x);
    const harness::DeviceArray y(device_, settings_.dtype, batch, model_.hidden);
    const Buffer scratch(device_, expert_block_scratch_bytes(next_layer(), batch, model_.choices));
    MatmulOptions options = options_of(settings_, timer_, scratch);
    int64_t turn = 0;
    const auto call = [&] {
      expert_block(x.view(), next_layer(), device_routings[++turn % routings].get(), y.view(), options);
    };
    const auto read = [&] {
      const int64_t experts = touched[++turn % routings];
      for (Stack* stack : {&gate_up_, &down_}) {
        const Memory blob = stack->rotation.next().blob();
        timer_.plain_read({blob.data, experts * stack->expert_bytes, blob.offset}, options.overlap_launches);
      }
    };

    Measurement result;
    result.workload = &workload_;
    result.batch = batch;
    result.routing = spread;
    result.time_first_calls(call, timer_);
    result.speed.bytes =
        std::reduce(touched.begin(), touched.end()) * (gate_up_.expert_bytes + down_.expert_bytes) / routings;
    result.speed.operations = 6 * static_cast<double>(batch * model_.choices * model_.hidden * model_.intermediate);
    for (const Stack* stack : {&gate_up_, &down_}) {
      result.rotated_bytes += stack->rotation.size() * model_.experts * stack->expert_bytes;
    }
    for (const Launch launch : settings_.launches) {
      options.overlap_launches = launch != Launch::serial;
      options.blob_unchanged = launch != Launch::rewritable;
      result.launch = launch;
      result.speed.read_seconds =
          timer_.seconds_per_run({{.calls = {read}, .copies = routings, .launch = launch}}).front();
      result.speed.seconds =
          timer_.seconds_per_run({{.calls = {call}, .copies = routings, .launch = launch, .outputs = {y.view()}}})
              .front();
      result.accuracy = check(host_x, host_routings[turn % routings], y.read(timer_.stream()));
      const auto plan_of = [&](Stack& stack) {
        return unstable::routed_plan(stack.rotation.next(), batch, model_.choices, settings_.dtype, options);
      };
      result.plan = fmt::format("{}; {}", plan_of(gate_up_), plan_of(down_));
      results.push_back(result);
    }
  }

 private:
  ExpertLayer next_layer() {
    return {gate_up_.rotation.next(), down_.rotation.next(), gate_up_.bias_view(), down_.bias_view()};
  }

  // The last token against float64, and all for being finite.
  harness::Accuracy check(const HostArray& x, const HostRouting& routing, const HostArray& y) const {
    const std::array last{x.rows() - 1};
    const HostArray exact =
        harness::exact_block(x.select_rows(last), gate_up_.host, down_.host, routing.select_tokens(last), y.dtype());
    return {.error = y.count_not_finite() == 0 ? harness::relative_error(y.select_rows(last), exact)
                                               : std::numeric_limits<double>::quiet_NaN(),
            .bound = harness::promised_routed_error(x.dtype(), y.dtype(), settings_.activations)};
  }

  const Workload& workload_;
  const Model& model_;
  const BenchSettings& settings_;
  const Device& device_;
  Timer& timer_;
  Stack gate_up_;
  Stack down_;
};

}  // namespace

std::vector<Measurement> measure_experts(const Workload& workload, const BenchSettings& settings, const Device& device,
                                         Timer& timer, Progress& progress) {
  progress.begin_step(fmt::format("{}: preparing the experts", workload.model->name));
  BlockBench bench(workload, settings, device, timer);
  std::vector<Measurement> results;
  for (const int64_t batch : settings.batches) {
    progress.begin_step(fmt::format("{}: timing batch {}", workload.model->name, batch));
    for (const auto spread : {harness::Spread::uniform, harness::Spread::skewed}) {
      bench.measure_batch(batch, spread, results);
    }
  }
  return results;
}

}  // namespace nybble::cli
