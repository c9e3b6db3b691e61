# Preloaded into the program, to see that it notices wrong results.
add_library(nybble_faulty_matmul MODULE faulty_matmul.cpp)
target_include_directories(nybble_faulty_matmul PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(nybble_faulty_matmul PRIVATE ${CMAKE_DL_LIBS})

nybble_add_test(cli_test
  SOURCES bench_test.cpp check_test.cpp inspect_test.cpp matmul_test.cpp npy_file.cpp program.cpp published_test.cpp
          quantize_test.cpp usage_test.cpp
  LIBRARIES nybble_harness nybble_test_support nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE
  NYBBLE_PROGRAM="$<TARGET_FILE:nybble_cli>" NYBBLE_FAULTY_MATMUL="$<TARGET_FILE:nybble_faulty_matmul>")
add_dependencies(cli_test nybble_cli nybble_faulty_matmul)
