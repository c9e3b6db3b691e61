// Few mutations of a safetensors file leave its sizes consistent, so few reach the packings. Here each line of the
// input is a tensor, "name type size... =contents", and the file is made to fit. A line "#key text" is metadata.
#include <sstream>

#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {

using namespace test;

namespace {

TestTensor parse_tensor(const std::string& line) {
  TestTensor tensor;
  std::istringstream words(line);
  words >> tensor.name >> tensor.type;
  const std::string& type = tensor.type;
  size_t bytes = type.ends_with("64") ? 8 : type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
  for (int64_t size = 0; words >> size; tensor.shape.push_back(size)) bytes *= size;
  tensor.bytes = line.substr(line.find('=') + 1);
  tensor.bytes.resize(std::min<size_t>(bytes, 4096));
  return tensor;
}

}  // namespace

std::vector<std::string> seeds() {
  const std::string shape = "\na.weight_shape I32 2 =" + bytes_of<int32_t>(8) + bytes_of<int32_t>(32);
  const std::string bitsandbytes =
      "a.weight U8 64 1\na.weight.quant_map F32 16\na.weight.quant_state.bitsandbytes__nf4 U8 ";
  const std::string config = "\n#quantization_config ";
  const std::string quark =
      R"({"method":"quark","pack_method":"order","global_quant_config":{"weight":{"dtype":"int4"}}})";
  const std::string comfy = "a.weight U8 16 16\na.weight_scale F8_E4M3 128 4\na.weight_scale_2 F32\n";
  const std::string torchao = R"(#a.weight {"_type":)";
  return {
      "a.qweight I32 4 8\na.qzeros I32 2 1\na.scales F16 2 8\na.g_idx I32 32 =\1\na.bias F32 8",
      "a.qweight I32 8 8\na.qzeros I32 2 2\na.scales F16 2 8",
      "a.weight_packed I32 8 8\na.weight_scale F16 8 2\na.weight_zero_point I32 2 2" + shape,
      "a.weight F8_E4M3 2 4 32\na.weight_scale_inv F32 2 1 2\nb.weight F8_E4M3 2 32\nb.weight_scale U8 2 1",
      "a.weight I8 2 32\na.weight_scale F16 2 1\na.weight_zero_point I8 2 1" + config + R"({"method":"sparseml"})",
      "a.weight U32 2 6\na.scales F16 2 1\na.biases F16 2 1" + config + R"({"bits":6})",
      "a.qweight I32 32 1\na.qzeros I32 2 1\na.scales F16 2 8",
      "a.weight_packed I32 8 4\na.weight_scale F16 8 2\na.weight_zero_point I32 1 2\na.weight_g_idx I32 32 =\1" + shape,
      "a.weight_packed I32 2 8 4\na.weight_scale F32 2 1 1\na.weight_zero_point I8 2 1 1 =\1" + shape,
      "a.weight_packed U8 2 16\na.weight_scale F8_E4M3 2 2\na.weight_global_scale F32 1",
      "a.weight_packed U8 2 16\na.weight_scale U8 2 1",
      "a.weight U8 2 1 16\na.weight_scale F8_E4M3 2 1 2\na.weight_scale_2 F32 2",
      "a_blocks U8 2 3 1 16\na_scales U8 2 3 1\na_bias BF16 2 3",
      "a.weight U32 2 2 4\na.scales F16 2 2 1\na.biases F16 2 2 1",
      "a.weight U32 2 4\na.scales U8 2 2\na.global_scale F32 1",
      "a.weight U8 2 16\na.weight_scale U8 2 1\nb.scales F32 2\nc.qweight I32 1\nc.d.weight F16 1",
      "a.weight I32 32 1\na.weight_zero_point I32 2 1\na.weight_scale F16 2 8" + config + quark,
      comfy + R"(#_quantization_metadata {"layers":{"a":{"format":"nvfp4","orig_shape":[9,21]}}})",
      comfy + "a.bias F32 9\n" + R"(a.comfy_quant U8 18 ={"format":"nvfp4"})",
      "a._weight_qdata I8 2 2 16\na._weight_scale F16 2 2 2\na._weight_zero_point F16 2 2 2\n" + torchao +
          R"("Int4Tensor","_data":{"block_size":[1,1,16],"shape":[2,2,32]}})",
      "a._weight_qdata I8 2 32 =\1\na._weight_scale F32 2 2\na._weight_zero_point I8 2 2 =\1\1\1\1\n" + torchao +
          R"("IntxUnpackedToInt8Tensor","_data":{"block_size":[1,16],"target_dtype":{"_data":"int4"}}})",
      "a._weight_qdata U8 2 16\na._weight_scale F8_E4M3 32 16\n" + torchao +
          R"("NVFP4Tensor","_data":{"block_size":16,"is_swizzled_scales":true}})",
      bitsandbytes + R"(31 ={"blocksize":64,"shape":[4,32]})" + "\na.weight.absmax F32 2",
      bitsandbytes + R"(72 ={"blocksize":64,"shape":[2,2,32],"nested_blocksize":2,"nested_offset":1})" +
          "\na.weight.absmax U8 2\na.weight.nested_absmax F32 1\na.weight.nested_quant_map F32 256"};
}

void feed(std::string_view input, const TemporaryFolder& folder) {
  static const auto model = folder.write("config.json", R"({"quantization_config": {"bits": 4}})").parent_path();
  TestTensors tensors;
  TestMetadata metadata;
  std::istringstream lines{std::string(input)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) {
      metadata[line.substr(1, line.find(' ') - 1)] = line.substr(line.find(' ') + 1);
    } else {
      tensors.push_back(parse_tensor(line));
    }
  }
  folder.write("model.safetensors", safetensors_file(tensors, metadata));
  read_everything(model);
}

}  // namespace nybble::fuzz
