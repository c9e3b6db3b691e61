# Without NYBBLE_FUZZ the targets are only compiled, so that they keep up with the readers.
add_library(fuzz_support OBJECT heap_file.cpp main.cpp read_everything.cpp)
target_include_directories(fuzz_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_support PUBLIC nybble_internal nybble_test_support)

foreach(reader IN ITEMS config gguf layers npy safetensors)
  if(NYBBLE_FUZZ)
    add_executable(fuzz_${reader} ${reader}.cpp)
    target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${reader} OBJECT ${reader}.cpp)
  endif()
  target_link_libraries(fuzz_${reader} PRIVATE fuzz_support)
endforeach()

target_include_directories(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli)
if(NYBBLE_FUZZ)
  target_sources(fuzz_npy PRIVATE ../../cli/npy.cpp ../../cli/output_file.cpp)
endif()
