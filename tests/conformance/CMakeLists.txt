find_package(Threads REQUIRED)

nybble_add_test(conformance_test
  SOURCES
    cpu_test.cpp
    experts_test.cpp
    families_test.cpp
    fp8_test.cpp
    gate_test.cpp
    hard_cases_test.cpp
    large_test.cpp
    packing_test.cpp
    product.cpp
    promises_test.cpp
    refusals_test.cpp
    routed.cpp
    sweep_test.cpp
    target.cpp
  LIBRARIES nybble_harness Threads::Threads)
target_compile_definitions(conformance_test PRIVATE NYBBLE_SANITIZED=$<BOOL:${NYBBLE_SANITIZE}>)

if(NYBBLE_CUDA)
  add_library(late_writer OBJECT late_writer.cu)  # nvcc does not take the tests' options
  target_sources(conformance_test PRIVATE
    cuda_blob_test.cpp cuda_fp8_test.cpp cuda_norm_test.cpp cuda_plans_test.cpp cuda_test.cpp)
  target_link_libraries(conformance_test PRIVATE late_writer CUDA::cudart_static)
endif()
if(NYBBLE_OPENCL)
  target_sources(conformance_test PRIVATE opencl_test.cpp)
endif()
