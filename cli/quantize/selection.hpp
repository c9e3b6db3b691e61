// Which of a model's tensors are quantized, and how.
#pragma once

#include <nybble/checkpoint.hpp>

#include <string>
#include <vector>

#include "commands.hpp"
#include "quantize/model_types.hpp"

namespace nybble::cli {

// A layer of the output: a matrix, some rows of one, or a whole stack.
struct SelectedLayer {
  int64_t experts() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t n() const { return shape[shape.size() - 2]; }
  int64_t k() const { return shape.back(); }

  std::string stem;
  std::vector<int64_t> shape;
  const Entry* source;
  DType dtype;
  int64_t first_expert = 0;
  int64_t first_output = 0;
  bool inputs_first = false;  // in the source
};

// A tensor of the output whose bytes are those of its parts, one after the other.
struct CopiedTensor {
  std::string name;
  std::vector<int64_t> shape;
  std::vector<const Entry*> parts;
};

// A matrix or a stack that stays as it is.
struct KeptTensor {
  const Entry* tensor;
  std::string reason;
};

// Other readers take only one kind of group for the whole model.
struct Selection {
  int64_t group_size = 0;
  bool zero_points = false;
  bool has_layers = false;  // numbered ones, outside which nothing is quantized
  bool dequantize_on_load = true;
  bool misleads_transformers = false;  // it would open the model, with random experts
  std::vector<SelectedLayer> layers;
  std::vector<CopiedTensor> copied;  // all other tensors
  std::vector<KeptTensor> kept;      // those among them that look like layers
  std::vector<std::string> warnings;
};

// The result points into `entries`. Refuses a model that is damaged, already quantized or has nothing to quantize.
Selection select_layers(const std::vector<Entry>& entries, const ModelTypes& types, const QuantizeArguments& arguments);

}  // namespace nybble::cli
