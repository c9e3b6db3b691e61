#include "bench/workload.hpp"

#include <algorithm>

#include "harness/random.hpp"
#include "harness/random_matrix.hpp"
#include "layers.hpp"

namespace nybble::cli {
namespace {

constexpr uint64_t seed = 1;

// Assigns the inputs to the groups at random. The weights are alike in every column, so they stay as they were.
QuantizedMatrix with_act_order(const QuantizedMatrix& matrix) {
  Arrays arrays = matrix.wide_arrays();
  const harness::MatrixData shuffled =
      harness::random_matrix_data({.n = 1, .k = arrays.k, .group_size = arrays.group_size, .act_order = true}, seed);
  arrays.group_index = shuffled.group_index.data();
  return QuantizedMatrix(arrays);
}

QuantizedMatrix generate_rows(const Shape& shape, const GeneratedFormat& format) {
  if (format.named != nullptr) return harness::random_matrix(format.named->of_shape(shape.n, shape.k), seed);
  const harness::HostArray weights = harness::gaussian(DType::f32, shape.n, shape.k, seed, {.deviation = 0.02F});
  return quantize(weights.view(),
                  {.group_size = format.group_size, .zero_points = format.zero_points, .search_scales = false});
}

// Quantizing all of a large layer would take longer than timing it, so one block of rows is repeated. Its height is a
// prime: a kernel that mixes up two tiles still gets a wrong result.
QuantizedMatrix generate(const Shape& shape, const GeneratedFormat& format) {
  constexpr int64_t block_rows = 251;
  QuantizedMatrix block = generate_rows({std::min(block_rows, shape.n), shape.k}, format);
  if (format.act_order) block = with_act_order(block);

  std::vector<QuantizedMatrix> parts(shape.n / block_rows, block);
  if (shape.n % block_rows != 0) parts.push_back(block.slice_n(0, shape.n % block_rows));
  return join(parts);
}

}  // namespace

Workload generated_workload(const Shape& shape, const GeneratedFormat& format, const Model* model) {
  return {shape, [shape, format] { return generate(shape, format); }, model};
}

Workload experts_workload(const Model& model, GeneratedFormat format) {
  if (model.is_gpt_oss && format == GeneratedFormat{}) format.named = &harness::mxfp4;
  return {.shape = {2 * model.intermediate, model.hidden},
          .load = {},
          .model = &model,
          .format = format.named != nullptr ? std::string(format.named->name) : "",
          .generate = [format](const Shape& shape) { return generate(shape, format); }};
}

std::vector<Workload> checkpoint_workloads(const Checkpoint& checkpoint) {
  std::vector<Workload> workloads;
  for (const DistinctLayer& layer : distinct_layers(checkpoint)) {
    const Entry& entry = layer.entry;
    workloads.push_back({.shape = {entry.n(), entry.k()},
                         .load = [checkpoint, name = entry.name] { return checkpoint.expert(name, 0); },
                         .layer = entry.name,
                         .format = entry.format,
                         .count = layer.count});
  }
  return workloads;
}

}  // namespace nybble::cli
