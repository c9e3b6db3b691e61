# The parts of the CUDA backend that run on the host. Its kernels answer to the conformance suite.
nybble_add_test(cuda_host_test SOURCES layout_test.cpp plan_test.cpp rate_fit_test.cpp LIBRARIES nybble_internal)
target_include_directories(cuda_host_test PRIVATE ${PROJECT_SOURCE_DIR})
