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

# A timer for each backend. It is apart because it brings a CUDA runtime of its own.
add_library(nybble_timer STATIC EXCLUDE_FROM_ALL timer/cpu_timer.cpp timer/rotation.cpp timer/timer.cpp)
target_link_libraries(nybble_timer PUBLIC nybble_harness PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

if(NYBBLE_CUDA)
  target_sources(nybble_timer PRIVATE timer/cublas.cpp timer/cuda_timer.cu)
  target_link_libraries(nybble_timer PRIVATE CUDA::cudart_static ${fmt_library})
  target_compile_definitions(nybble_timer PRIVATE NYBBLE_CUDA_TIMER)
endif()

if(NYBBLE_OPENCL)
  target_sources(nybble_timer PRIVATE timer/opencl_timer.cpp)
  target_compile_definitions(nybble_timer PRIVATE NYBBLE_OPENCL_TIMER)
endif()
