// The matrices to be timed.
#pragma once

#include <nybble/checkpoint.hpp>

#include <functional>
#include <string>
#include <vector>

#include "bench/settings.hpp"

namespace nybble::cli {

struct Workload {
  Shape shape;
  std::function<QuantizedMatrix()> load;  // late, so that one matrix is in memory at a time
  const Model* model = nullptr;           // the one whose layer this is a part of
  std::string layer = {};                 // its name in a checkpoint
  std::string format = {};                // of a checkpoint's layer, or of experts in a named format
  size_t count = 1;                       // of the checkpoint's layers with this shape and format
  std::function<QuantizedMatrix(const Shape&)> generate = {};  // for experts, in place of `load`
};

// Gaussian weights, quantized; or in a named format, random codes and scales.
Workload generated_workload(const Shape& shape, const GeneratedFormat& format, const Model* model = nullptr);

// gpt-oss has its own format, unless another is asked for.
Workload experts_workload(const Model& model, GeneratedFormat format);

std::vector<Workload> checkpoint_workloads(const Checkpoint& checkpoint);

}  // namespace nybble::cli
