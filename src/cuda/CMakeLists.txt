# The layout and the planners are plain C++, so their tests need neither a GPU nor the toolkit.
target_sources(nybble_internal PRIVATE
  decode_model.cpp decode_planner.cpp gemm_model.cpp gemm_planner.cpp layout.cpp layout_tail.cpp plan.cpp
  plan_text.cpp)

if(NOT NYBBLE_CUDA)
  target_sources(nybble_internal PRIVATE absent.cpp)
  return()
endif()

target_sources(nybble_internal PRIVATE
  current_device.cpp decode.cu device.cpp driver.cpp gemm_launch.cpp plain.cu prepare.cu routing.cu x_map.cpp)
target_link_libraries(nybble_internal PRIVATE CUDA::cudart_static)

# A file for each entry of gemm_shapes, so that they compile side by side.
foreach(shape RANGE 10)
  file(CONFIGURE OUTPUT gemm_shape_${shape}.cu CONTENT [[
#include "cuda/gemm_kernel.cuh"
template nybble::impl::cuda::GemmKernels nybble::impl::cuda::instantiate_gemm<@shape@>();
]])
  target_sources(nybble_internal PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gemm_shape_${shape}.cu)
endforeach()
