#include "products.hpp"

#include <nybble/experts.hpp>

#include <cstring>

#include "weights.hpp"

namespace nybble::ggml {
namespace {

constexpr int64_t max_choices = 1024;

View rows_of(const ggml_tensor& tensor, int64_t rows, size_t row_bytes, size_t offset = 0) {
  const DType type = tensor.type == GGML_TYPE_F32   ? DType::f32
                     : tensor.type == GGML_TYPE_F16 ? DType::f16
                                                    : DType::bf16;
  return {tensor.data, type, rows, tensor.ne[0], static_cast<int64_t>(row_bytes / size_of(type)), offset};
}

View all_rows_of(const ggml_tensor& tensor) { return rows_of(tensor, ggml_nrows(&tensor), tensor.nb[1]); }

View matrix_of(const ggml_tensor& tensor, int64_t i2, int64_t i3) {
  return rows_of(tensor, tensor.ne[1], tensor.nb[1], i2 * tensor.nb[2] + i3 * tensor.nb[3]);
}

bool has_even_rows(const ggml_tensor& tensor) {
  return (tensor.ne[2] == 1 || tensor.nb[2] == tensor.ne[1] * tensor.nb[1]) &&
         (tensor.ne[3] == 1 || tensor.nb[3] == tensor.ne[1] * tensor.ne[2] * tensor.nb[1]);
}

}  // namespace

bool can_multiply(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL_MAT_ID) return false;
  const ggml_tensor& x = *node.src[1];
  const bool is_float = x.type == GGML_TYPE_F32 || x.type == GGML_TYPE_F16 || x.type == GGML_TYPE_BF16;
  if (!can_pack(*node.src[0]) || !is_float || x.nb[0] != ggml_type_size(x.type)) return false;
  if (node.type != GGML_TYPE_F32 || !ggml_is_contiguous(&node)) return false;
  if (node.op == GGML_OP_MUL_MAT) return true;
  const int64_t choices = node.ne[1];
  return choices <= max_choices && (x.ne[1] == 1 || (x.ne[1] == choices && has_even_rows(x)));
}

void Multiplier::multiply(const ggml_tensor& node) {
  if (ggml_is_empty(&node)) return;
  const PackedMatrix stack = packed_weights(*node.src[0], options_.threads);
  if (node.op == GGML_OP_MUL_MAT) return multiply_dense(*node.src[1], stack, node);
  multiply_routed(*node.src[1], stack, *node.src[2], node);
}

// In each of the two outer dimensions, a run of x's matrices shares one of the weights'.
void Multiplier::multiply_dense(const ggml_tensor& x, const PackedMatrix& stack, const ggml_tensor& y) const {
  if (stack.experts() == 1 && has_even_rows(x)) return matmul(all_rows_of(x), stack, all_rows_of(y), options_);
  const ggml_tensor& w = *y.src[0];
  for (int64_t i3 = 0; i3 < x.ne[3]; ++i3) {
    for (int64_t i2 = 0; i2 < x.ne[2]; ++i2) {
      const int64_t index = i3 / (x.ne[3] / w.ne[3]) * w.ne[2] + i2 / (x.ne[2] / w.ne[2]);
      matmul(matrix_of(x, i2, i3), stack.expert(index), matrix_of(y, i2, i3), options_);
    }
  }
}

// The ids are [choices, tokens], often as a view of a longer ranking. x is [k, 1 or choices, tokens].
void Multiplier::multiply_routed(const ggml_tensor& x, const PackedMatrix& stack, const ggml_tensor& ids,
                                 const ggml_tensor& y) {
  const int64_t choices = ids.ne[0];
  const int64_t tokens = ids.ne[1];
  dense_ids_.resize(tokens * choices);
  for (int64_t pair = 0; pair < tokens * choices; ++pair) {
    const auto* id = static_cast<const std::byte*>(ids.data) + pair / choices * ids.nb[1] + pair % choices * ids.nb[0];
    std::memcpy(&dense_ids_[pair], id, sizeof(int32_t));
  }
  scratch_.resize(std::max(scratch_.size(), routed_scratch_bytes(stack, tokens, choices)));
  MatmulOptions options = options_;
  options.scratch = {scratch_.data(), scratch_.size()};
  routed_matmul(x.ne[1] == 1 ? rows_of(x, tokens, x.nb[2]) : all_rows_of(x), stack,
                {tokens, choices, dense_ids_.data()}, all_rows_of(y), options);
}

}  // namespace nybble::ggml
