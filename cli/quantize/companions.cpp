#include "quantize/companions.hpp"

#include <algorithm>

#include "error.hpp"

namespace nybble::cli {
namespace {

namespace fs = std::filesystem;

bool is_adapter(const fs::path& file) { return file.stem() == "adapter_model"; }

bool is_weights(const fs::path& file) {
  const std::string name = file.filename();
  const auto endings = {".safetensors", ".index.json", ".bin", ".pt",      ".pth", ".ckpt",  ".gguf",
                        ".onnx",        ".onnx_data",  ".h5",  ".msgpack", ".ot",  ".tflite"};
  return !is_adapter(file) && std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

// The output has its own config, which one that was left by an earlier quantizer would outrank.
bool is_superseded(const fs::path& name) {
  return name == "config.json" || name == "quantize_config.json" || name == "quant_config.json" ||
         name == "hf_quant_config.json";
}

bool is_hidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

bool holds_weights(const fs::path& folder) {
  return std::ranges::any_of(fs::recursive_directory_iterator(folder),
                             [](const fs::path& file) { return is_weights(file); });
}

void copy_whole(const fs::path& from, const fs::path& to) {
  if (!fs::is_directory(from) && !fs::is_regular_file(from)) {
    fail("{} is no file; if it is a link, its download has not finished", from.string());
  }
  fs::copy(from, to, fs::copy_options::recursive);
}

}  // namespace

void require_no_bare_adapter(const fs::path& model) {
  if (!is_adapter(model) && (!fs::exists(model / "adapter_config.json") || fs::exists(model / "config.json"))) return;
  fail("{} is an adapter; quantize the model that it adapts, or merge the two first", model.string());
}

std::vector<std::string> copy_companions(const fs::path& from, const fs::path& to) {
  std::vector<std::string> left_out;
  for (const fs::path& path : fs::directory_iterator(from)) {
    if (is_hidden(path) || is_superseded(path.filename())) continue;
    if (fs::is_directory(path) && holds_weights(path)) {
      left_out.push_back(path.filename());
    } else if (!is_weights(path)) {
      copy_whole(path, to / path.filename());
    }
  }
  std::ranges::sort(left_out);
  return left_out;
}

}  // namespace nybble::cli
