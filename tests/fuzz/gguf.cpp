#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {

using namespace test;

std::vector<std::string> seeds() {
  const GgufOptions options{.alignment = 8,
                            .settings = {gguf_string("split.count") + bytes_of<uint32_t>(2) + bytes_of<uint16_t>(1),
                                         gguf_string("words") + bytes_of<uint32_t>(9) + bytes_of<uint32_t>(8) +
                                             bytes_of<uint64_t>(1) + gguf_string("a")}};
  std::vector<std::string> files;
  for (const char* type : {"Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "Q5_K", "Q6_K", "Q8_0"}) {
    TestTensors tensors{float_tensor("a.bias", {2, 1}, {1, 2}), {"a.weight", type, {2, 1, 256}, std::string(544, 'x')}};
    if (std::string_view(type) == "NVFP4") tensors.push_back(float_tensor("a.scale", {2}, {1, 2}));
    files.push_back(gguf_file(tensors, options));
  }
  const GgufOptions rotated{.settings = {gguf_string("prism.hadamard.version") + bytes_of<uint32_t>(0) + "\1"}};
  files.push_back(gguf_file({q4_0_tensor("a.weight", random_layer({.n = 1}))}, rotated));
  return files;
}

void feed(std::string_view input, const TemporaryFolder& folder) { read_everything(folder.write("model.gguf", input)); }

}  // namespace nybble::fuzz
