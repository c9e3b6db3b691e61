#include "conformance/target.hpp"

#include <nybble/unstable.hpp>

#include <algorithm>
#include <cctype>

namespace nybble::conformance {
namespace {

// GoogleTest takes only letters, digits and underscores.
std::string as_test_name(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; });
  return text;
}

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const DeviceInfo& info : devices()) names.push_back(info.name);
  return names;
}

// The one test of a device that cannot be used, so that its absence from the others shows.
using Devices = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(, Devices, testing::ValuesIn(device_names()),
                         [](const auto& test) { return as_test_name(test.param); });

TEST_P(Devices, OpenAndHaveKernels) {
  for (const DeviceInfo& info : devices()) {
    if (info.name == GetParam() && !info.problem.empty()) GTEST_SKIP() << info.name << ": " << info.problem;
  }
  const Device device(GetParam());
  EXPECT_EQ(device.info().name, GetParam());
  EXPECT_FALSE(unstable::kernels(device).empty());
}

}  // namespace

PackedMatrix Target::adopt(const PackedMatrix& packed) const {
  return forced ? unstable::force(packed, kernel) : packed;
}

PackedMatrix Target::pack(const QuantizedMatrix& matrix, const PackOptions& options) const {
  return adopt(nybble::pack(matrix, device, options));
}

// GPUs are listed before the CPU.
bool Target::on_processor() const {
  const std::vector<std::string> names = device_names();
  return std::ranges::find(names, device.info().name) >= std::ranges::find(names, "cpu");
}

std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

std::vector<Target> kernels_of(const Device& device) {
  std::vector<Target> targets;
  for (const std::string& kernel : unstable::kernels(device)) {
    targets.push_back({as_test_name(device.info().name + "_" + kernel), device, kernel, !targets.empty()});
  }
  return targets;
}

std::vector<Target> every_device(std::optional<Backend> only) {
  std::vector<Target> targets;
  for (const DeviceInfo& info : devices()) {
    if (!info.problem.empty() || info.backend != only.value_or(info.backend)) continue;
    const Device device(info.name);
    targets.push_back({as_test_name(info.name), device, unstable::kernels(device).at(0)});
  }
  return targets;
}

std::vector<Target> every_kernel(std::optional<Backend> only) {
  std::vector<Target> targets;
  for (const Target& usual : every_device(only)) {
    for (const Target& target : kernels_of(usual.device)) targets.push_back(target);
  }
  return targets;
}

std::vector<Target> tensor_core_kernels() {
  std::vector<Target> targets = every_kernel(Backend::cuda);
  std::erase_if(targets, [](const Target& target) { return target.kernel == "fallback"; });
  return targets;
}

}  // namespace nybble::conformance
