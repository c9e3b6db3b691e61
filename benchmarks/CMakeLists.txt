if(NYBBLE_CUDA)
  add_executable(sweep_plans sweep_plans.cpp)
  target_link_libraries(sweep_plans PRIVATE nybble::nybble nybble_harness fmt::fmt CUDA::cudart_static)
endif()
