#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>

#include "commands.hpp"
#include "error.hpp"
#include "layers.hpp"
#include "output_folder.hpp"
#include "progress.hpp"
#include "quantize/anatomy.hpp"
#include "quantize/companions.hpp"
#include "quantize/compressed_tensors.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

namespace fs = std::filesystem;

// Sums of squares.
struct Loss {
  std::string percent() const { return fmt::format("{:.2f}%", error == 0 ? 0 : 100 * std::sqrt(error / weights)); }

  void add(const Loss& other) { *this = {error + other.error, weights + other.weights}; }

  double error = 0;
  double weights = 0;
};

// [n, k] in their own type, and aligned, as a file's bytes need not be.
std::unique_ptr<char[]> read_weights(const SelectedLayer& layer, int64_t expert) {
  const Entry& source = *layer.source;
  const int64_t size = size_of(layer.dtype);
  const int64_t n = layer.n();
  const int64_t k = layer.k();
  const auto* matrix =
      static_cast<const char*>(source.data) + (layer.first_expert + expert) * source.n() * source.k() * size;
  const int64_t output_stride = layer.inputs_first ? 1 : k;
  const int64_t input_stride = layer.inputs_first ? source.k() : 1;
  auto stored = std::make_unique_for_overwrite<char[]>(n * k * size);
#pragma omp parallel for
  for (int64_t row = 0; row < n; ++row) {
    const char* from = matrix + (layer.first_output + row) * output_stride * size;
    const int64_t run = layer.inputs_first ? 1 : k;
    for (int64_t input = 0; input < k; input += run) {
      std::memcpy(&stored[(row * k + input) * size], from + input * input_stride * size, run * size);
    }
  }
  return stored;
}

Loss quantize_matrix(const Checkpoint& model, const SelectedLayer& layer, int64_t expert, const Selection& selection,
                     SafetensorsWriter& file) {
  const int64_t n = layer.n();
  const int64_t k = layer.k();
  const auto before = std::make_unique_for_overwrite<float[]>(n * k);
  const auto after = std::make_unique_for_overwrite<float[]>(n * k);
  const auto stored = read_weights(layer, expert);
  const View original{stored.get(), layer.dtype, n, k};
  convert(original, {before.get(), DType::f32, n, k});
  try {
    QuantizeOptions options{selection.group_size, layer.dtype, selection.zero_points};
    const auto importance =
        layer.source->shape.size() == 2 ? model.importance(layer.source->name) : std::vector<float>(k, 1);
    options.importance = {importance.data(), DType::f32, 1, k};
    const QuantizedMatrix matrix = quantize(original, options);
    write_matrix(layer, matrix, file);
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

// Empty if there is no such file.
std::string read_text(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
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

// A stack is one line, however many layers it has become.
void print_losses(const Selection& selection, const std::map<const Entry*, Loss>& losses) {
  constexpr auto right = Table::Align::right;
  Table table({{"layer"}, {"shape", right}, {"group", right}, {"error", right}});
  for (const auto& [source, loss] : losses) {
    table.add({std::string(stem_of(*source)), format_shape(source->shape), std::to_string(selection.group_size),
               loss.percent()});
  }
  table.print();
}

void print_report(const Selection& selection, const std::map<const Entry*, Loss>& losses) {
  print_losses(selection, losses);
  fmt::print("\n");
  for (const auto& [tensor, reason] : selection.kept) {
    fmt::print("Not quantized: {} ({})\n", printable(stem_of(*tensor)), reason);
  }
  Loss total;
  for (const auto& [source, loss] : losses) total.add(loss);
  fmt::print("Quantized {}, {} zero points, with a relative L2 error of {} in the weights.\n",
             format_count(selection.layers.size(), "layer"), selection.zero_points ? "with" : "without",
             total.percent());
}

}  // namespace

void run_quantize(const QuantizeArguments& arguments) {
  if (arguments.output.empty()) fail<UsageError>("--output is empty; name a folder");
  const Checkpoint model(arguments.model);
  require_apart(arguments.model, arguments.output);
  require_no_bare_adapter(arguments.model);
  if (const std::string problem = model.info().problem; !problem.empty()) fail("{}", problem);
  print_checkpoint_warnings(model);
  const bool is_folder = fs::is_directory(arguments.model);
  const fs::path source = is_folder ? fs::path(arguments.model) : fs::path(arguments.model).parent_path();
  const std::string config = read_text(source / "config.json");
  const std::vector<Entry> entries = model.entries();
  const Selection selection = select_layers(entries, ModelTypes(config), arguments);

  std::map<const Entry*, Loss> losses;
  std::vector<std::string> left_out;
  {
    OutputFolder output(arguments.output);
    for (const std::string& warning : selection.warnings) print_warning(warning);
    if (is_folder) left_out = copy_companions(source, output.partial());
    Progress progress(selection.layers.size() + selection.copied.size());
    SafetensorsWriter file(output.partial() / "model.safetensors", records_of(selection));
    for (const SelectedLayer& layer : selection.layers) {
      progress.begin_step(layer.stem);
      for (int64_t expert = 0; expert < layer.experts(); ++expert) {
        output.stop_if_interrupted();
        losses[layer.source].add(quantize_matrix(model, layer, expert, selection, file));
      }
    }
    for (const auto& [name, shape, parts] : selection.copied) {
      output.stop_if_interrupted();
      progress.begin_step(name);
      for (const Entry* part : parts) file.append(name, part->data, part->bytes);
    }
    file.commit();
    write_text(output.partial() / "config.json", config_text(config, selection));
    output.commit();
  }
  print_report(selection, losses);
  for (const std::string& name : left_out) fmt::print("Not copied: {} (it holds weights)\n", printable(name));
  fmt::print("Wrote {}: {} of tensors\n", printable(arguments.output),
             format_bytes(fs::file_size(fs::path(arguments.output) / "model.safetensors")));
}

}  // namespace nybble::cli
