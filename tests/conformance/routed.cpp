#include "conformance/routed.hpp"

#include <nybble/unstable.hpp>

#include <functional>

namespace nybble::conformance {
namespace {

HostExperts random_experts(const StackFormat& format, uint64_t seed) {
  HostExperts made{{}, format.gate};
  for (int64_t i = 0; i < format.experts; ++i) made.matrices.push_back(random_matrix(format.matrix, seed * 1000 + i));
  if (format.bias_type) made.bias = gaussian(*format.bias_type, format.experts, format.matrix.n, seed);
  return made;
}

using Multiply = std::function<void(const View& x, const Routing&, const View& y, MatmulOptions)>;

HostArray run_with(const HostArray& host_x, const PackedMatrix& last, const HostRouting& routing,
                   const RoutedCall& call, size_t scratch_bytes, const Multiply& multiply) {
  const Device device = last.device();
  const DeviceArray x(device, host_x, call.x_place);
  const DeviceArray y(device, call.y_type, routing.weights.empty() ? routing.pairs() : routing.tokens(), last.outputs(),
                      call.y_place);
  const DeviceArray scratch(device, DType::f16, 1, static_cast<int64_t>(scratch_bytes / 2), {.offset = 2});
  const DeviceRouting routes(device, routing);
  multiply(x.view(), routes.get(), y.view(),
           {.scratch = {const_cast<void*>(scratch.view().data), scratch_bytes, scratch.view().offset},
            .batch_invariant = call.batch_invariant,
            .threads = call.threads,
            .activations = call.activations});
  EXPECT_EQ(y.damaged_bytes_around(), 0);
  EXPECT_EQ(scratch.damaged_bytes_around(), 0);
  return y.read();
}

}  // namespace

Stack::Stack(const Target& target, const StackFormat& format, uint64_t seed)
    : Stack(target, random_experts(format, seed)) {}

Stack::Stack(const Target& target, HostExperts experts)
    : host_(std::move(experts)),
      packed_(target.adopt(pack_experts(host_.matrices, target.device, {.gate = host_.gate}))) {
  if (host_.bias) bias_.emplace(target.device, *host_.bias, Placement{.row_stride = packed_.n() + 1, .offset = 1});
}

void Stack::force(const std::string& plan) { packed_ = unstable::force(packed_, plan); }

HostArray run_routed(const HostArray& x, const Stack& w, const HostRouting& routing, const RoutedCall& call) {
  return run_with(x, w.packed(), routing, call, routed_scratch_bytes(w.packed(), routing.tokens(), routing.choices),
                  [&](const View& input, const Routing& routes, const View& y, MatmulOptions options) {
                    options.bias = w.bias();
                    routed_matmul(input, w.packed(), routes, y, options);
                  });
}

HostArray run_block(const HostArray& x, const Stack& gate_up, const Stack& down, const HostRouting& routing,
                    const RoutedCall& call) {
  const ExpertLayer layer{gate_up.packed(), down.packed(), gate_up.bias(), down.bias()};
  return run_with(x, layer.down, routing, call, expert_block_scratch_bytes(layer, routing.tokens(), routing.choices),
                  [&](const View& input, const Routing& routes, const View& y, const MatmulOptions& options) {
                    expert_block(input, layer, routes, y, options);
                  });
}

HostRouting without_weights(HostRouting routing) {
  routing.weights.clear();
  return routing;
}

testing::AssertionResult computes_pairs(const HostArray& x, const Stack& w, const HostRouting& routing,
                                        const RoutedCall& call) {
  const HostExperts& experts = w.host();
  const CallKind kind{routing.tokens(), x.dtype(), call.y_type, call.batch_invariant, call.activations};
  const HostArray y = run_routed(x, w, without_weights(routing), call);
  for (int64_t expert = 0; expert < std::ssize(experts.matrices); ++expert) {
    const std::vector<int64_t> pairs = routing.pairs_of(expert);
    if (pairs.empty()) continue;
    Expected expected(inputs_of(x, routing, pairs), experts.matrices[expert], kind);
    if (experts.bias) expected.add(1, experts.bias->select_rows(std::array{expert}));
    if (experts.gate) expected.apply(*experts.gate);
    if (auto result = expected.matches(y.select_rows(pairs)); !result) {
      return result << "\n  expert " << expert << " of " << pairs.size() << " pairs; " << describe(kind);
    }
  }
  for (int64_t pair = 0; pair < routing.pairs(); ++pair) {
    if (routing.ids[pair] >= 0 && routing.ids[pair] < std::ssize(experts.matrices)) continue;
    if (y.select_rows(std::array{pair}) != HostArray(call.y_type, 1, y.columns())) {
      return testing::AssertionFailure() << "pair " << pair << " has no expert, but its row is not 0";
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_close(const HostArray& y, const HostArray& exact, DType x_type, Activations activations) {
  const double bound = promised_routed_error(x_type, y.dtype(), activations);
  for (int64_t row = 0; row < y.rows(); ++row) {
    const double error = relative_error(y.select_rows(std::array{row}), exact.select_rows(std::array{row}));
    if (!(error <= 2 * bound)) return testing::AssertionFailure() << "row " << row << " has an error of " << error;
  }
  const double error = relative_error(y, exact);
  return testing::AssertionResult(error <= bound) << "the error is " << error << "; promised " << bound;
}

}  // namespace nybble::conformance
