target_sources(nybble_internal PRIVATE
  awq.cpp
  checkpoint.cpp
  config.cpp
  gguf.cpp
  gptq.cpp
  json.cpp
  mapped_file.cpp
  model.cpp
  other_packings.cpp
  packing.cpp
  q4_0.cpp
  safetensors.cpp
  tensor.cpp
  transpose.cpp)
target_link_libraries(nybble_internal PRIVATE nlohmann_json::nlohmann_json)

target_sources(nybble PRIVATE ../api/checkpoint.cpp)
