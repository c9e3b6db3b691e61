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

# A file for each entry of gemm_shapes, so that they compile side by side; or two files, which read the headers less.
set(parts 0 1 2 3 4 5 6 7 8 9 10)
if(CMAKE_UNITY_BUILD)
  set(parts 0_1_2_3_4_5_10 6_7_8_9)
endif()
foreach(part IN LISTS parts)
  string(REGEX REPLACE "([0-9]+)_?" "template GemmKernels instantiate_gemm<\\1>();\n" instances ${part})
  file(CONFIGURE OUTPUT gemm_shape_${part}.cu CONTENT [[
#include "cuda/gemm_kernel.cuh"
namespace nybble::impl::cuda {
@instances@}
]])
  target_sources(nybble_internal PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gemm_shape_${part}.cu)
endforeach()
