// Running one product on a target, and judging each of its outputs.
#pragma once

#include <optional>
#include <string>

#include "conformance/target.hpp"
#include "harness/checks.hpp"
#include "harness/device_array.hpp"
#include "harness/random.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::conformance {

using namespace harness;

inline constexpr auto kernel_types = {DType::f16, DType::bf16, DType::f32};
inline constexpr std::initializer_list<int64_t> group_sizes = {16, 32, 48, 64, 96, 128, 144, 256, 384, 512, whole_row};

enum class Addend { none, separate, y_itself };

// Everything about a matmul but its matrix.
struct Call {
  CallKind kind = {};
  Normal x_values = {};
  Placement x_place = {};
  Placement y_place = {};
  float alpha = 1;
  float beta = 0;
  Addend c = Addend::none;
  DType c_type = DType::f32;  // of a separate c
  Placement c_place = {};
  std::optional<DType> bias_type = {};
  Placement bias_place = {};
  std::optional<Gate> gate = {};  // that the matrix was packed with
  bool scratch = true;
  bool overlap_launches = true;
  uint64_t seed = 0;
};

std::string describe(const CallKind& kind);

// The float64 value of every output, and how far from it a correct kernel may be.
class Expected {
 public:
  Expected(const HostArray& x, const QuantizedMatrix& w, const CallKind& kind, float alpha = 1);

  // `values` is [m, n], or one row for all.
  void add(float factor, const HostArray& values);

  // A gate's rows halve the columns.
  void apply(const Gate& gate);

  testing::AssertionResult matches(const HostArray& y) const;

 private:
  int64_t columns_;
  std::vector<double> values_;
  std::vector<double> slack_;
};

// Every output is right and nothing else is written. A failure tells the call and its plan.
testing::AssertionResult computes(const QuantizedMatrix& matrix, const PackedMatrix& packed, const Call& call);

// The same for a random matrix.
testing::AssertionResult computes(const Target& target, const MatrixFormat& format, const Call& call);

testing::AssertionResult passes(const Verdict& verdict);
testing::AssertionResult same_bits(const HostArray& a, const HostArray& b);

}  // namespace nybble::conformance
