#include "harness/routing.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "harness/random.hpp"

namespace nybble::harness {
namespace {

std::span<const std::byte> bytes_of_ids(const HostRouting& routing) {
  return routing.int64_ids.empty() ? std::as_bytes(std::span(routing.ids))
                                   : std::as_bytes(std::span(routing.int64_ids));
}

}  // namespace

std::vector<int64_t> HostRouting::pairs_of(int64_t expert) const {
  std::vector<int64_t> found;
  for (int64_t pair = 0; pair < pairs(); ++pair) {
    if (ids[pair] == expert) found.push_back(pair);
  }
  return found;
}

int64_t HostRouting::experts_touched() const { return std::ssize(std::set(ids.begin(), ids.end())); }

HostRouting HostRouting::select_tokens(std::span<const int64_t> tokens) const {
  HostRouting selected{.choices = choices, .weights_on_input = weights_on_input};
  for (const int64_t token : tokens) {
    for (int64_t pair = token * choices; pair < (token + 1) * choices; ++pair) {
      selected.ids.push_back(ids[pair]);
      if (!weights.empty()) selected.weights.push_back(weights[pair]);
      if (!int64_ids.empty()) selected.int64_ids.push_back(int64_ids[pair]);
    }
  }
  return selected;
}

HostRouting random_routing(int64_t tokens, int64_t choices, int64_t experts, Spread spread, uint64_t seed) {
  Random random(seed);
  std::vector<double> popularity(experts);
  for (int64_t rank = 0; rank < experts; ++rank) {
    popularity[rank] = spread == Spread::skewed ? 1.0 / static_cast<double>(rank + 1) : 1;
    std::swap(popularity[rank], popularity[random.between(0, rank)]);
  }
  HostRouting routing{choices};
  for (int64_t token = 0; token < tokens; ++token) {
    std::vector<double> left = popularity;
    std::vector<double> weights;
    for (int64_t choice = 0; choice < choices; ++choice) {
      double draw = random.uniform() * std::accumulate(left.begin(), left.end(), 0.0);
      int32_t id = 0;
      while (id + 1 < experts && draw >= left[id]) draw -= left[id++];
      left[id] = 0;
      routing.ids.push_back(id);
      weights.push_back(0.5 + random.uniform());
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (const double weight : weights) routing.weights.push_back(static_cast<float>(weight / total));
  }
  return routing;
}

HostRouting with_unit_weights(HostRouting routing) {
  routing.weights.assign(routing.ids.size(), 1);
  routing.weights_on_input = false;
  return routing;
}

HostRouting with_int64_ids(HostRouting routing, std::vector<int64_t> ids) {
  routing.ids.clear();
  for (const int64_t id : ids)
    routing.ids.push_back(static_cast<int32_t>(std::clamp<int64_t>(id, INT32_MIN, INT32_MAX)));
  routing.int64_ids = std::move(ids);
  return routing;
}

// The weights follow the ids. A spare word gives even no tokens an address.
DeviceRouting::DeviceRouting(const Device& device, const HostRouting& routing)
    : memory_(device, bytes_of_ids(routing).size() + (routing.weights.size() + 1) * sizeof(float)),
      routing_{.tokens = routing.tokens(),
               .choices = routing.choices,
               .ids = memory_.data(),
               .id_type = routing.int64_ids.empty() ? IdType::int32 : IdType::int64,
               .weights_on_input = routing.weights_on_input} {
  if (!routing.weights.empty()) {
    routing_.weights = memory_.data();
    routing_.weights_offset = bytes_of_ids(routing).size();
  }
  write(routing);
}

void DeviceRouting::write(const HostRouting& routing) {
  memory_.write(bytes_of_ids(routing).data(), bytes_of_ids(routing).size());
  memory_.write(routing.weights.data(), routing.weights.size() * sizeof(float), routing_.weights_offset);
}

}  // namespace nybble::harness
