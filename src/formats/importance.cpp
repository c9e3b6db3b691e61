#include "formats/importance.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace nybble::impl::formats {
namespace {

using Energies = std::vector<double>;

double squared(DType type, const uint8_t* values, int64_t index) {
  const double value = load(type, values, index);
  return value * value;
}

// So that the mean is 1.
Energies normalized(Energies values) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (double& value : values) value = mean > 0 ? value / mean : 1;
  return values;
}

void multiply(Energies& values, const Energies& factors) {
  std::ranges::transform(values, factors, values.begin(), std::multiplies());
}

Energies row_energies(const Tensor& matrix, const Threads& threads) {
  const DType type = matrix.float_type().value();
  const int64_t columns = static_cast<int64_t>(matrix.elements()) / matrix.shape[0];
  Energies sums(matrix.shape[0]);
  threads.for_each(matrix.shape[0], columns, [&](int64_t row) {
    const uint8_t* values = matrix.slab(row, matrix.shape[0]);
    double sum = 0;
    for (int64_t column = 0; column < columns; ++column) sum += squared(type, values, column);
    sums[row] = sum;
  });
  return normalized(std::move(sums));
}

// The inverse of each column's energy, with every row counting alike. Each task takes some columns of all the rows, so
// the sums do not depend on the threads.
Energies smallness_of_columns(const Tensor& matrix, const Threads& threads) {
  const DType type = matrix.float_type().value();
  const Energies rows = row_energies(matrix, threads);
  const int64_t columns = matrix.shape[1];
  constexpr int64_t task_columns = 256;
  Energies sums(columns);
  threads.for_each(ceil_div(columns, task_columns), task_columns * std::ssize(rows), [&](int64_t task) {
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const uint8_t* values = matrix.slab(row, matrix.shape[0]);
      const double share = rows[row] > 0 ? 1 / rows[row] : 0;
      for (int64_t column = task * task_columns; column < std::min(columns, (task + 1) * task_columns); ++column) {
        sums[column] += share * squared(type, values, column);
      }
    }
  });
  sums = normalized(std::move(sums));
  constexpr double least = 1e-3;  // a column that was pruned says nothing of its input
  for (double& sum : sums) sum = 1 / std::max(sum, least);
  return sums;
}

bool has_negatives(const Tensor& norm) {
  for (int64_t i = 0; i < norm.shape[0]; ++i) {
    if (load(norm.float_type().value(), norm.data, i) < 0) return true;
  }
  return false;
}

}  // namespace

// Null unless there is such a tensor, of that shape. A size of 0 stands for any.
const Tensor* ImportanceEstimator::floats(std::string_view name, const Shape& shape) const {
  const Tensor* tensor = checkpoint_.find_dense(name);
  const auto fits = [](int64_t found, int64_t wanted) { return found > 0 && (wanted == 0 || found == wanted); };
  return tensor != nullptr && tensor->float_type() && std::ranges::equal(tensor->shape, shape, fits) ? tensor : nullptr;
}

Energies ImportanceEstimator::of_down(std::string_view module, const Tensor& down, const Threads& threads) const {
  const Tensor* gate = floats(fmt::format("{}.gate_proj.weight", module), {down.shape[1], 0});
  const Tensor* up = floats(fmt::format("{}.up_proj.weight", module), {down.shape[1], 0});
  if (gate == nullptr || up == nullptr) return {};
  Energies importance = smallness_of_columns(down, threads);
  for (const Tensor* source : {gate, up}) multiply(importance, row_energies(*source, threads));
  return importance;
}

// Of q, k and v, which share their inputs, v's columns follow them most closely.
Energies ImportanceEstimator::of_attention(std::string_view layer, const Tensor& projection,
                                           const Threads& threads) const {
  const int64_t width = projection.shape[1];
  const Tensor* v = floats(fmt::format("{}.self_attn.v_proj.weight", layer), {0, width});
  const Tensor* norm = floats(fmt::format("{}.input_layernorm.weight", layer), {width});
  if (norm == nullptr) return {};
  const ResidualStream& stream = stream_of(layer.substr(0, layer.rfind('.')), width, threads);
  Energies importance = smallness_of_columns(v != nullptr ? *v : projection, threads);
  multiply(importance, stream.energy);
  if (stream.norms_are_factors) multiply(importance, row_energies(*norm, threads));
  return importance;
}

// The energies are squared, since the few channels that are written most strongly grow the most.
const ImportanceEstimator::ResidualStream& ImportanceEstimator::stream_of(std::string_view layers, int64_t width,
                                                                          const Threads& threads) const {
  const std::lock_guard lock(mutex_);
  const std::pair key(std::string(layers), width);
  if (const auto known = streams_.find(key); known != streams_.end()) return known->second;

  Energies energy(width);
  int64_t norms_without_negatives = 0;
  int64_t count = 0;
  for (; const Tensor* norm = floats(fmt::format("{}.{}.input_layernorm.weight", layers, count), {width}); ++count) {
    norms_without_negatives += has_negatives(*norm) ? 0 : 1;
    for (const char* name : {"self_attn.o_proj", "mlp.down_proj"}) {
      const Tensor* writer = floats(fmt::format("{}.{}.{}.weight", layers, count, name), {width, 0});
      if (writer == nullptr) continue;
      std::ranges::transform(energy, row_energies(*writer, threads), energy.begin(),
                             [](double sum, double one) { return sum + one * one; });
    }
  }
  return streams_[key] = {normalized(std::move(energy)), 2 * norms_without_negatives > count};
}

std::vector<float> ImportanceEstimator::estimate(std::string_view name, const Threads& threads) const {
  const std::string_view full_name = checkpoint_.find(name).name;
  const Tensor* matrix = floats(full_name, {0, 0});
  require(matrix != nullptr, "'{}' is not a matrix of F16, BF16 or F32", full_name);

  const auto before = [&](std::string_view ending) { return full_name.substr(0, full_name.size() - ending.size()); };
  Energies importance;
  if (constexpr std::string_view down = ".down_proj.weight"; full_name.ends_with(down)) {
    importance = of_down(before(down), *matrix, threads);
  }
  for (const char* projection : {"q", "k", "v", "qkv"}) {
    const std::string ending = fmt::format(".self_attn.{}_proj.weight", projection);
    if (full_name.ends_with(ending)) importance = of_attention(before(ending), *matrix, threads);
  }
  // A weight that is not finite is for the quantizer to refuse, by its place.
  if (importance.empty() || !std::isfinite(std::accumulate(importance.begin(), importance.end(), 0.0))) {
    importance.assign(matrix->shape[1], 1);
  }
  importance = normalized(std::move(importance));
  return {importance.begin(), importance.end()};
}

}  // namespace nybble::impl::formats
