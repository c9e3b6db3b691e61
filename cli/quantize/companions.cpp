#include "quantize/companions.hpp"

#include <algorithm>

#include "error.hpp"

namespace nybble::cli {
namespace {

namespace fs = std::filesystem;

bool is_adapter(const fs::path& file) { return file.stem() == "adapter_model"; }

bool is_weights(const fs::path& file) {
  const std::string name = file.filename();
  const auto endings = {".safetensors", ".bin",       ".pt", ".pth",     ".ckpt", ".gguf",
                        ".onnx",        ".onnx_data", ".h5", ".msgpack", ".ot",   ".tflite"};
  return !is_adapter(file) &&
         (name.find(".index.") != std::string::npos ||
          std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); }));
}

// The model itself, in any of the forms that it is published in.
bool is_the_model(const fs::path& file) {
  const std::string name = file.filename();
  const auto starts = {"model", "pytorch_model", "tf_model", "flax_model", "rust_model"};
  return is_weights(file) && std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

// Such as a projector or a set of voices, which the model's code may load. Anything large is a second model, or the
// state of its training; and readers would take a second safetensors file for a part of the first.
bool is_side_file(const fs::path& file) {
  constexpr uintmax_t most_bytes = 256 << 20;
  return (file.extension() == ".pt" || file.extension() == ".bin") && fs::is_regular_file(file) &&
         fs::file_size(file) <= most_bytes;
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
  if (fs::is_regular_file(from)) {
    fs::copy_file(from, to);
  } else if (fs::is_directory(from)) {
    fs::create_directory(to);
    for (const fs::path& inner : fs::directory_iterator(from)) copy_whole(inner, to / inner.filename());
  } else {
    fail("{} is no file; if it is a link, its download has not finished", from.string());
  }
}

}  // namespace

void require_no_bare_adapter(const fs::path& model) {
  bool has_adapter = is_adapter(model);
  if (fs::is_directory(model)) {
    for (const fs::path& file : fs::directory_iterator(model)) {
      if (file.extension() != ".safetensors" || is_hidden(file)) continue;
      if (!is_adapter(file)) return;
      has_adapter = true;
    }
  }
  if (!has_adapter) return;
  fail("the only safetensors of {} are an adapter's; quantize the safetensors of the model that it adapts",
       model.string());
}

std::vector<std::string> copy_companions(const fs::path& from, const fs::path& to) {
  std::vector<std::string> left_out;
  for (const fs::path& path : fs::directory_iterator(from)) {
    if (is_hidden(path) || is_superseded(path.filename()) || is_the_model(path)) continue;
    if (fs::is_directory(path) ? holds_weights(path) : is_weights(path) && !is_side_file(path)) {
      left_out.push_back(path.filename());
    } else {
      copy_whole(path, to / path.filename());
    }
  }
  std::ranges::sort(left_out);
  return left_out;
}

}  // namespace nybble::cli
