#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {

using namespace test;

std::vector<std::string> seeds() {
  const TestLayer layer = random_layer({.n = 8, .k = 32, .group_size = 16, .act_order = true});
  return {safetensors_file(gptq_tensors("a", layer)), safetensors_file(awq_tensors("a", layer)),
          safetensors_file(compressed_tensors("a", layer)),
          safetensors_file({float_tensor("a", {}, {1}), float_tensor("b", {0, 2}, {})}),
          safetensors_file(awq_tensors("a", layer), {{"quantization_config", R"({"pack_method": "order"})"}})};
}

void feed(std::string_view input, const TemporaryFolder& folder) {
  read_everything(folder.write("model.safetensors", input));
}

}  // namespace nybble::fuzz
