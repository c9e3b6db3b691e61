// Tensors that transformers joins as it loads them. In a 4-bit model it does so only for 4-bit ones, and loses the
// others.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "quantize/selection.hpp"

namespace nybble::cli {

// "a.experts" of "a.experts.3.up_proj.weight"; nothing for a tensor that is not one of an expert's layers.
std::optional<std::string_view> experts_of(std::string_view name, const ExpertNames& names);

// A layer for each expert becomes the stacks "gate_up_proj" and "down_proj".
void stack_experts(std::vector<CopiedTensor>& tensors, const ExpertNames& names);

// "q_conv1d.weight", and its like for k and v, become one "conv1d.weight".
void join_convolutions(std::vector<CopiedTensor>& tensors);

}  // namespace nybble::cli
