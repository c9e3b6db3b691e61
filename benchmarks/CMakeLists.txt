find_package(Threads REQUIRED)

add_executable(load_checkpoint load_checkpoint.cpp)
target_link_libraries(load_checkpoint PRIVATE nybble_test_support fmt::fmt Threads::Threads)

add_executable(fit_plans fit_plans.cpp)
target_include_directories(fit_plans PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fit_plans PRIVATE nybble_internal)

if(NYBBLE_CUDA)
  add_executable(sweep_plans sweep_plans.cpp)
  target_link_libraries(sweep_plans PRIVATE nybble_timer fmt::fmt)
endif()

# Where the user has installed one: see docs/speed-cpu.md.
find_package(ggml CONFIG QUIET)
if(ggml_FOUND)
  find_package(CLI11 REQUIRED)
  foreach(program beside_ggml beside_ggml_experts)
    add_executable(${program} ${program}.cpp ggml_peer.cpp)
    target_link_libraries(${program} PRIVATE nybble_test_support nybble_harness fmt::fmt CLI11::CLI11 ggml::ggml)
  endforeach()
endif()

find_library(CLBLAST_LIBRARY clblast)
if(NYBBLE_OPENCL AND CLBLAST_LIBRARY)
  find_package(CLI11 REQUIRED)
  add_executable(beside_clblast beside_clblast.cpp)
  target_link_libraries(beside_clblast PRIVATE nybble_harness fmt::fmt CLI11::CLI11 ${CLBLAST_LIBRARY})
endif()
