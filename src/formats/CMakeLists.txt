target_sources(nybble_internal PRIVATE
  awq.cpp
  bitsandbytes.cpp
  checkpoint.cpp
  compressed_tensors.cpp
  config.cpp
  dense.cpp
  fp4.cpp
  gguf.cpp
  gguf_layers.cpp
  gpt_oss.cpp
  gptq.cpp
  group_size.cpp
  json.cpp
  mapped_file.cpp
  mlx.cpp
  model.cpp
  modelopt.cpp
  modules.cpp
  names.cpp
  other_packings.cpp
  packing.cpp
  safetensors.cpp
  tensor.cpp
  transpose.cpp)
target_link_libraries(nybble_internal PUBLIC nlohmann_json::nlohmann_json)
