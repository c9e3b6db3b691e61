#include <algorithm>
#include <cmath>
#include <memory>

#include "commands.hpp"
#include "error.hpp"
#include "output_folder.hpp"
#include "progress.hpp"
#include "quantize/compressed_tensors.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

namespace fs = std::filesystem;

// Sums of squares.
struct Loss {
  std::string percent() const { return fmt::format("{:.2f}%", error == 0 ? 0 : 100 * std::sqrt(error / weights)); }

  double error = 0;
  double weights = 0;
};

Loss quantize_layer(const Checkpoint& model, const SelectedLayer& layer, bool zero_points, SafetensorsWriter& file) {
  const int64_t n = layer.weight.n();
  const int64_t k = layer.weight.k();
  const auto before = std::make_unique_for_overwrite<float[]>(n * k);
  const auto after = std::make_unique_for_overwrite<float[]>(n * k);
  model.read_tensor(layer.weight.name, {before.get(), DType::f32, n, k});
  try {
    const QuantizedMatrix matrix =
        quantize({before.get(), DType::f32, n, k}, {layer.group_size, layer.dtype, zero_points});
    write_layer(layer.stem, matrix, file);
    matrix.dequantize({after.get(), DType::f32, n, k});
  } catch (const Error& error) {
    fail("cannot quantize {}: {}", layer.stem, error.what());
  }

  double error = 0;
  double weights = 0;
#pragma omp parallel for reduction(+ : error, weights)
  for (int64_t i = 0; i < n * k; ++i) {
    const double weight = before[i];
    error += (after[i] - weight) * (after[i] - weight);
    weights += weight * weight;
  }
  return {error, weights};
}

// The tokenizer, the licence and the like: all but weights in any form.
void copy_companions(const fs::path& from, const fs::path& to) {
  for (const fs::directory_entry& file : fs::directory_iterator(from)) {
    const std::string name = file.path().filename();
    const auto is_ending = [&name](const char* ending) { return name.ends_with(ending); };
    const auto weights = {".safetensors", ".index.json", ".bin", ".pt",      ".pth", ".ckpt",  ".gguf",
                          ".onnx",        ".onnx_data",  ".h5",  ".msgpack", ".ot",  ".tflite"};
    if (file.is_directory() || name.starts_with('.') || name == "config.json" ||
        std::ranges::any_of(weights, is_ending)) {
      continue;
    }
    if (!file.is_regular_file())
      fail("{} is no file; if it is a link, its download has not finished", file.path().string());
    fs::copy_file(file.path(), to / name);
  }
}

void write_text(const fs::path& path, const std::string& text) {
  OutputFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

void require_apart(const fs::path& model, const fs::path& output) {
  const fs::path within = fs::weakly_canonical(fs::absolute(output)).lexically_relative(fs::canonical(model));
  if (*within.begin() == "..") return;
  fail<UsageError>("the output {} lies within the model; name a folder outside it", output.string());
}

void print_report(const Selection& selection, const std::vector<Loss>& losses) {
  constexpr auto right = Table::Align::right;
  Table table({{"layer"}, {"shape", right}, {"group", right}, {"error", right}});
  Loss total;
  for (size_t i = 0; i < losses.size(); ++i) {
    const SelectedLayer& layer = selection.layers[i];
    table.add({layer.stem, format_shape(layer.weight.shape), std::to_string(layer.group_size), losses[i].percent()});
    total = {total.error + losses[i].error, total.weights + losses[i].weights};
  }
  table.print();
  fmt::print("\n");
  for (const auto& [stem, reason] : selection.kept_matrices) {
    fmt::print("Not quantized: {} ({})\n", printable(stem), reason);
  }
  for (const Entry& entry : selection.copied) {
    if (entry.shape.size() > 2) {
      fmt::print("Not quantized: {} ({} is no matrix)\n", printable(entry.name), format_shape(entry.shape));
    }
  }
  fmt::print("Quantized {}, with a relative L2 error of {} in the weights.\n", format_count(losses.size(), "layer"),
             total.percent());
}

}  // namespace

void run_quantize(const QuantizeArguments& arguments) {
  const Checkpoint model(arguments.model);
  require_apart(arguments.model, arguments.output);
  const Selection selection = select_layers(model, arguments.group_size, arguments.ignored);
  const bool is_folder = fs::is_directory(arguments.model);
  const fs::path source = is_folder ? fs::path(arguments.model) : fs::path(arguments.model).parent_path();

  std::vector<Loss> losses;
  {
    OutputFolder output(arguments.output);
    Progress progress(selection.layers.size() + selection.copied.size());
    SafetensorsWriter file(output.partial() / "model.safetensors", records_of(selection, arguments.zero_points));
    for (const SelectedLayer& layer : selection.layers) {
      output.stop_if_interrupted();
      progress.begin_step(layer.stem);
      losses.push_back(quantize_layer(model, layer, arguments.zero_points, file));
    }
    for (const Entry& entry : selection.copied) {
      output.stop_if_interrupted();
      progress.begin_step(entry.name);
      file.write(entry.name, entry.data);
    }
    file.commit();
    if (is_folder) copy_companions(source, output.partial());
    write_text(output.partial() / "config.json", config_text(source / "config.json", selection, arguments.zero_points));
    output.commit();
  }
  print_report(selection, losses);
  fmt::print("Wrote {}: {} of tensors\n", printable(arguments.output),
             format_bytes(fs::file_size(fs::path(arguments.output) / "model.safetensors")));
}

}  // namespace nybble::cli
