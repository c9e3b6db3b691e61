add_executable(nybble_cli
  bench.cpp
  bench/measure.cpp
  bench/measure_experts.cpp
  bench/output_check.cpp
  bench/report.cpp
  bench/workload.cpp
  check.cpp
  devices.cpp
  inspect.cpp
  layers.cpp
  main.cpp
  matmul.cpp
  npy.cpp
  output_file.cpp
  output_folder.cpp
  progress.cpp
  quantize.cpp
  quantize/anatomy.cpp
  quantize/companions.cpp
  quantize/compressed_tensors.cpp
  quantize/joining.cpp
  quantize/model_types.cpp
  quantize/safetensors_writer.cpp
  quantize/selection.cpp
  text.cpp
  values.cpp)
set_target_properties(nybble_cli PROPERTIES OUTPUT_NAME nybble)
target_include_directories(nybble_cli PRIVATE .)
target_link_libraries(nybble_cli PRIVATE
  nybble::nybble nybble_timer CLI11::CLI11 ${fmt_library} nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

# With both optimization and sanitizers, CLI11 and the JSON library take minutes to compile.
if(NYBBLE_SANITIZE)
  target_compile_options(nybble_cli PRIVATE -O0)
endif()
