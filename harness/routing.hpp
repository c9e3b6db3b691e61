// Routings for layers of experts, on the host and on a device.
#pragma once

#include <nybble/experts.hpp>

#include <vector>

namespace nybble::harness {

// How popular the experts are. With a skew, the nth most popular is drawn 1/n as often as the first.
enum class Spread { uniform, skewed };

constexpr const char* name_of(Spread spread) { return spread == Spread::uniform ? "uniform" : "skewed"; }

struct HostRouting {
  int64_t pairs() const { return std::ssize(ids); }
  int64_t tokens() const { return pairs() / choices; }
  std::vector<int64_t> pairs_of(int64_t expert) const;
  int64_t experts_touched() const;
  HostRouting select_tokens(std::span<const int64_t> tokens) const;

  int64_t choices = 1;
  std::vector<int32_t> ids = {};
  std::vector<float> weights = {};  // empty for a row of y for each pair
  bool weights_on_input = false;
  std::vector<int64_t> int64_ids = {};  // what a device gets in place of `ids`, unless it is empty
};

// A token's experts all differ, and its weights add up to 1. Each seed has its own popular experts.
HostRouting random_routing(int64_t tokens, int64_t choices, int64_t experts, Spread spread, uint64_t seed);

// What is left to do once the weights have been applied to x.
HostRouting with_unit_weights(HostRouting routing);

// The same routing with these ids. Its int32 ones become the nearest that there are.
HostRouting with_int64_ids(HostRouting routing, std::vector<int64_t> ids);

class DeviceRouting {
 public:
  DeviceRouting(const Device& device, const HostRouting& routing);

  const Routing& get() const { return routing_; }

  // Of the same size and kind.
  void write(const HostRouting& routing);

 private:
  Buffer memory_;
  Routing routing_;
};

}  // namespace nybble::harness
