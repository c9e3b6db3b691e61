// Running routed products and expert blocks on a target.
#pragma once

#include "conformance/product.hpp"
#include "harness/experts.hpp"

namespace nybble::conformance {

struct StackFormat {
  MatrixFormat matrix;
  int64_t experts = 1;
  std::optional<Gate> gate = {};
  std::optional<DType> bias_type = {};
};

// Random experts, on the host and on a target.
class Stack {
 public:
  Stack(const Target& target, const StackFormat& format, uint64_t seed = 0);
  Stack(const Target& target, HostExperts experts);

  const HostExperts& host() const { return host_; }
  const PackedMatrix& packed() const { return packed_; }
  View bias() const { return bias_ ? bias_->view() : View{}; }

  void force(const std::string& plan);

 private:
  HostExperts host_;
  PackedMatrix packed_;
  std::optional<DeviceArray> bias_;
};

struct RoutedCall {
  DType y_type = DType::f32;
  Placement x_place = {};
  Placement y_place = {};
  bool batch_invariant = false;
  Threads threads = {};
  Activations activations = Activations::int16;
};

// Both give y, with exactly the scratch that is asked for, and fail the test if they write around either.
HostArray run_routed(const HostArray& x, const Stack& w, const HostRouting& routing, const RoutedCall& call = {});
HostArray run_block(const HostArray& x, const Stack& gate_up, const Stack& down, const HostRouting& routing,
                    const RoutedCall& call = {});

HostRouting without_weights(HostRouting routing);

// Every output of every pair is as close as a dense product's, and those of a pair with no expert are 0.
testing::AssertionResult computes_pairs(const HostArray& x, const Stack& w, const HostRouting& routing,
                                        const RoutedCall& call = {});

// All of y is within the promised error, and no row has twice as much.
testing::AssertionResult is_close(const HostArray& y, const HostArray& exact, DType x_type,
                                  Activations activations = Activations::int16);

}  // namespace nybble::conformance
