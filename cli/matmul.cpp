#include <nybble/nybble.hpp>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <optional>

#include "commands.hpp"
#include "error.hpp"
#include "harness/checks.hpp"
#include "harness/device_array.hpp"
#include "layers.hpp"
#include "npy.hpp"
#include "progress.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

using harness::HostArray;

std::vector<double> row_values(const View& dense, int64_t row) {
  const size_t offset = row * dense.columns * size_of(dense.dtype);
  return HostArray(DType::f64, {dense.data, dense.dtype, 1, dense.columns, contiguous, offset}).values();
}

// Rounds the input to the type of the computation, in which each finite value must stay finite.
HostArray to_activations(const View& input, DType dtype, const std::string& path) {
  HostArray x(dtype, input);
  if (dtype == input.dtype) return x;
  for (int64_t row = 0; row < x.rows(); ++row) {
    const std::vector<double> before = row_values(input, row);
    const std::vector<double> after = row_values(x.view(), row);
    for (int64_t column = 0; column < x.columns(); ++column) {
      if (std::isfinite(after[column]) || !std::isfinite(before[column])) continue;
      fail("{} has the value {:g} in row {}, column {}, which is too large for {}; {}", path, before[column], row,
           column, harness::name_of(dtype), dtype == DType::f16 ? "use --dtype f32 or bf16" : "scale the input down");
    }
  }
  return x;
}

void warn_of_overflow(const HostArray& x, const HostArray& y) {
  for (int64_t row = 0; row < y.rows(); ++row) {
    if (y.count_not_finite(row) == 0 || x.count_not_finite(row) != 0) continue;
    print_warning(fmt::format("row {} of the input is finite, but its result is not finite in {}{}", row,
                              harness::name_of(y.dtype()), y.dtype() == DType::f16 ? "; try --dtype f32" : ""));
    return;
  }
}

HostArray apply_layer(const Checkpoint& checkpoint, const std::string& name, int64_t expert, const HostArray& x,
                      const Device& device) {
  print_layer_warning(checkpoint, name);
  Progress progress(2);
  progress.begin_step("loading " + name);
  const PackedMatrix w = pack(checkpoint.expert(name, expert), device);
  std::optional<harness::DeviceArray> bias;
  MatmulOptions options;
  if (const auto values = checkpoint.bias(name)) {
    options.bias =
        bias.emplace(device, HostArray(DType::f32, {values->data() + expert * w.n(), DType::f32, 1, w.n()})).view();
  }
  progress.begin_step("multiplying");
  return harness::multiply(x, w, x.dtype(), options);
}

// A slip of the finger must not cost the user a model.
void require_no_model_file(const std::filesystem::path& output) {
  if (!std::filesystem::is_regular_file(output) || output.extension() == ".npy") return;
  std::string start(npy_magic.size(), '\0');
  std::ifstream(output, std::ios::binary).read(start.data(), std::ssize(start));
  if (start != npy_magic && std::filesystem::file_size(output) > 0)
    fail<UsageError>("the output {} would replace a file that is no array; name an .npy file", output.string());
}

}  // namespace

void run_matmul(const MatmulArguments& arguments, const Device& device) {
  require_no_model_file(arguments.output);
  const Checkpoint checkpoint(arguments.checkpoint);
  print_checkpoint_warnings(checkpoint);
  const Entry layer = checkpoint.find(arguments.layer);
  if (layer.kind == EntryKind::layer && layer.experts() > 1 && !arguments.expert) {
    fail<UsageError>("{} is a stack of {} experts; choose one with --expert", layer.name, layer.experts());
  }
  const NpyArray input = read_npy(arguments.input);
  // Any other kind of entry is refused, with its reason, when it is read.
  if (input.shape.empty() || (layer.kind == EntryKind::layer && input.shape.back() != layer.shape.back())) {
    fail("{} has the shape {}, but {} is {}; the input's last dimension must be the layer's", arguments.input,
         format_shape(input.shape), layer.name, format_shape(layer.shape));
  }

  const DType dtype = arguments.dtype.value_or(input.dtype == DType::f64 ? DType::f32 : input.dtype);
  const HostArray x = to_activations(input.as_matrix(), dtype, arguments.input);
  HostArray y = apply_layer(checkpoint, arguments.layer, arguments.expert.value_or(0), x, device);
  warn_of_overflow(x, y);

  if (dtype == DType::bf16) y = HostArray(DType::f32, y.view());
  std::vector<int64_t> shape = input.shape;
  shape.back() = y.columns();
  write_npy(arguments.output, shape, y.view());
  fmt::print("Wrote {}: {} {}, computed in {} on {}\n", printable(arguments.output), format_shape(shape),
             harness::name_of(y.dtype()), harness::name_of(dtype), describe(device));
}

}  // namespace nybble::cli
