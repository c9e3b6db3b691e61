#include "core/cpu_quota.hpp"

#include <algorithm>
#include <fstream>
#include <string>

#include "core/arithmetic.hpp"

namespace nybble::impl {
namespace {

// Version 2 has both numbers in one file, and writes no limit as "max". Version 1 writes it as -1.
std::optional<int64_t> quota_of(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(ceil_div(quota, period)) : std::nullopt;
}

}  // namespace

// A line is "number:controllers:path". A group's limit also binds those below it, and a container may see only the
// last part of the path.
std::optional<int64_t> cpu_quota(const std::filesystem::path& root) {
  std::optional<int64_t> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const auto quota = quota_of(mount / group)) least = std::min(*quota, least.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace nybble::impl
