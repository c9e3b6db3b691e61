#pragma once

#include <nybble/checkpoint.hpp>

#include <vector>

namespace nybble::cli {

struct DistinctLayer {
  Entry entry;       // the first of its kind
  size_t count = 0;  // how many the checkpoint has
};

// One 4-bit layer of each shape and format: a model has hundreds, but only a few kinds. Fails if there is none, and
// warns of entries that cannot be read.
std::vector<DistinctLayer> distinct_layers(const Checkpoint& checkpoint);

}  // namespace nybble::cli
