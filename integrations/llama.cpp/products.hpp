// MUL_MAT and MUL_MAT_ID. ggml lists sizes fastest first, so its weights are [k, n, ...] and its x is [k, m, ...].
#pragma once

#include <ggml.h>
#include <nybble/matmul.hpp>

#include <vector>

namespace nybble::ggml {

bool can_multiply(const ggml_tensor& node);

class Multiplier {
 public:
  explicit Multiplier(Activations activations) : options_{.activations = activations} {}

  void set_threads(int count) { options_.threads.count = count; }
  void multiply(const ggml_tensor& node);

 private:
  void multiply_dense(const ggml_tensor& x, const PackedMatrix& stack, const ggml_tensor& y) const;
  void multiply_routed(const ggml_tensor& x, const PackedMatrix& stack, const ggml_tensor& ids, const ggml_tensor& y);

  MatmulOptions options_;
  std::vector<int32_t> dense_ids_;
  std::vector<std::byte> scratch_;
};

}  // namespace nybble::ggml
