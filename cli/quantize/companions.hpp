// The files of a model's folder other than its weights and its config: the tokenizer, the licence, an adapter.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace nybble::cli {

// An adapter's matrices are no model's layers.
void require_no_bare_adapter(const std::filesystem::path& model);

// Returns what it left out: other weights, and subfolders that hold some, whose configs would be of no use alone.
std::vector<std::string> copy_companions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace nybble::cli
