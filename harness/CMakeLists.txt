# Data, error measures and checks of the promises, shared by the program and the conformance suite.
add_library(nybble_harness STATIC
  accuracy.cpp
  checks.cpp
  device_array.cpp
  experts.cpp
  host_array.cpp
  plain_read.cpp
  random.cpp
  random_matrix.cpp
  routing.cpp)
target_include_directories(nybble_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(nybble_harness PUBLIC nybble::nybble PRIVATE ${fmt_library} OpenMP::OpenMP_CXX)

if(NYBBLE_OPENCL)
  target_sources(nybble_harness PRIVATE opencl_queue.cpp)
  target_link_libraries(nybble_harness PUBLIC nybble_opencl_driver)
endif()
