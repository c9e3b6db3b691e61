// A target is its `seeds` and its `feed`.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "support/model_files.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::fuzz {

// Valid inputs, from which the fuzzer starts.
std::vector<std::string> seeds();

void feed(std::string_view input, const test::TemporaryFolder& folder);

// Opens a checkpoint and reads all that it lists. Aborts if that fails by anything but a refusal of the file.
void read_everything(const std::filesystem::path& path);

}  // namespace nybble::fuzz
