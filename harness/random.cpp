#include "harness/random.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

namespace nybble::harness {
namespace {

// Drawing from a table of Box-Muller samples is many times quicker than the transform itself.
const std::vector<float>& standard_normal_samples() {
  static const std::vector<float> samples = [] {
    std::vector<float> table(size_t{1} << 16);
    Random random(0);
    for (size_t i = 0; i < table.size(); i += 2) {
      const double radius = std::sqrt(-2 * std::log(1 - random.uniform()));
      table[i] = static_cast<float>(radius * std::cos(2 * std::numbers::pi * random.uniform()));
      table[i + 1] = -table[i];
    }
    return table;
  }();
  return samples;
}

}  // namespace

void Random::fill(std::span<uint8_t> bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = bits();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, bytes.size() - at));
  }
}

HostArray gaussian(DType dtype, int64_t rows, int64_t columns, uint64_t seed, const Normal& normal) {
  const std::vector<float>& samples = standard_normal_samples();
  HostArray array(dtype, rows, columns);
#pragma omp parallel for if (rows * columns > 1 << 20)
  for (int64_t row = 0; row < rows; ++row) {
    Random random(seed, row);
    std::vector<float> values(columns);
    for (float& value : values) value = normal.mean + normal.deviation * samples[random.bits() >> 48];
    convert({values.data(), DType::f32, 1, columns}, {array.row(row).data(), dtype, 1, columns});
  }
  return array;
}

}  // namespace nybble::harness
