// What the suite runs on. A new backend or kernel joins it by appearing in nybble::devices() or unstable::kernels().
//
// A test's name ends in its target: Sweep.RandomCases/cuda0_hopper, or Packing.IsLossless/cpu where no kernel matters.
// Suites with "Large" in their name are too heavy to run under a GPU sanitizer.
#pragma once

#include <gtest/gtest.h>
#include <nybble/packed.hpp>

#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace nybble::conformance {

struct Target {
  // The same blob, multiplied by this target's kernel.
  PackedMatrix adopt(const PackedMatrix& packed) const;
  PackedMatrix pack(const QuantizedMatrix& matrix, const PackOptions& options = {}) const;

  // The CPU, or OpenCL on it.
  bool on_processor() const;

  std::string name;
  Device device;
  std::string kernel;
  bool forced = false;  // a device's usual kernel is reached as users reach it
};

std::ostream& operator<<(std::ostream& out, const Target& target);

std::vector<Target> kernels_of(const Device& device);

// Of the devices that can be used here.
std::vector<Target> every_device(std::optional<Backend> only = {});
std::vector<Target> every_kernel(std::optional<Backend> only = {});
std::vector<Target> tensor_core_kernels();  // of CUDA

class TargetTest : public testing::TestWithParam<Target> {
 protected:
  static const Target& target() { return GetParam(); }
  static const Device& device() { return GetParam().device; }
};

}  // namespace nybble::conformance

// Declares a suite whose tests run once for each of `targets`, of which a machine may have none.
// NOLINTBEGIN(bugprone-macro-parentheses): Suite is a name being declared
#define CONFORMANCE_SUITE(Suite, targets)               \
  using Suite = TargetTest;                             \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(targets), testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
