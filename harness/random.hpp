// Seeded random data. A seed gives the same data with any standard library and any number of threads.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "harness/host_array.hpp"

namespace nybble::harness {

// SplitMix64.
class Random {
 public:
  // The streams of one seed are unrelated, so each row of an array can have its own.
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(mix(mix(seed) + stream)) {}

  uint64_t bits() { return mix(state_ += 0x9e3779b97f4a7c15); }

  // Both ends included.
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(bits() % (high - low + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  // From 0 up to 1.
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

  template <class Value>
  Value pick(std::initializer_list<Value> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  void fill(std::span<uint8_t> bytes);

 private:
  static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }

  uint64_t state_;
};

struct Normal {
  float mean = 0;
  float deviation = 1;
};

HostArray gaussian(DType dtype, int64_t rows, int64_t columns, uint64_t seed, const Normal& normal = {});

}  // namespace nybble::harness
