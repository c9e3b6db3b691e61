// Taking layers from a checkpoint, and telling the user what there is to know of them.
#pragma once

#include <nybble/checkpoint.hpp>

#include <string>
#include <vector>

namespace nybble::cli {

struct DistinctLayer {
  Entry entry;
  size_t count = 0;  // of layers like it
};

// The first layer of each shape and format. Warns of what is left out or doubtful, and fails if there is no layer.
std::vector<DistinctLayer> distinct_layers(const Checkpoint& checkpoint);

void print_checkpoint_warnings(const Checkpoint& checkpoint);
void print_layer_warning(const Checkpoint& checkpoint, const std::string& name);

}  // namespace nybble::cli
