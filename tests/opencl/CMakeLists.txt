# The parts of the OpenCL backend that the public interface cannot reach. Its kernels answer to the conformance suite.
nybble_add_test(opencl_host_test SOURCES plan_test.cpp LIBRARIES nybble_internal)
if(NYBBLE_OPENCL)
  target_sources(opencl_host_test PRIVATE programs_test.cpp)
endif()
