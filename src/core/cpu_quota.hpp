// How much processor time Linux's control groups leave this process, as in a container started with `--cpus`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace nybble::impl {

// In processors, rounded up; nothing if there is no limit. `root` stands for "/".
std::optional<int64_t> cpu_quota(const std::filesystem::path& root);

}  // namespace nybble::impl
