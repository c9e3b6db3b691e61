// Which of a model's tensors are quantized, and how.
#pragma once

#include <nybble/checkpoint.hpp>

#include <span>
#include <string>
#include <vector>

namespace nybble::cli {

struct SelectedLayer {
  Entry weight;
  std::string stem;
  DType dtype;
  int64_t group_size;
};

struct KeptMatrix {
  std::string stem;
  std::string reason;
};

struct Selection {
  std::vector<SelectedLayer> layers;
  std::vector<Entry> copied;              // all other tensors
  std::vector<KeptMatrix> kept_matrices;  // those among them that look like layers
};

// Refuses a model that is damaged, already quantized or has nothing to quantize.
Selection select_layers(const Checkpoint& model, int64_t group_size, std::span<const std::string> ignored);

}  // namespace nybble::cli
