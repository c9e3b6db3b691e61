# The layout and the planners are plain C++, so their tests need neither a GPU nor the toolkit.
target_sources(nybble_internal PRIVATE
  layout/layout.cpp
  layout/tail.cpp
  layout/wide_words.cpp
  plan/gemm_model.cpp
  plan/gemm_planner.cpp
  plan/gemv_model.cpp
  plan/gemv_planner.cpp
  plan/plan.cpp
  plan/rates.cpp
  plan/text.cpp)

if(NOT NYBBLE_CUDA)
  target_sources(nybble_internal PRIVATE runtime/absent.cpp)
  return()
endif()

target_sources(nybble_internal PRIVATE
  common/prepare_x.cu
  driver/current_device.cpp
  driver/entry_points.cpp
  driver/launch.cpp
  driver/tensor_map.cpp
  fallback/kernel.cu
  gemm/add_slices.cu
  gemm/launch.cpp
  gemv/kernel.cu
  moe/routing.cu
  runtime/device.cpp
  runtime/gpu.cu)
target_link_libraries(nybble_internal PRIVATE CUDA::cudart_static)

# A file for each entry of gemm_shapes, so that they compile side by side; or two files, which read the headers less.
set(parts 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)
if(CMAKE_UNITY_BUILD)
  set(parts 0_1_2_3_4_5_6_7_8_9_10_11_12_13 14_15_16_17_18)
endif()
foreach(part IN LISTS parts)
  string(REGEX REPLACE "([0-9]+)_?" "template std::vector<GemmKernel> instantiate_gemm<\\1>();\n" instances ${part})
  file(CONFIGURE OUTPUT gemm_shape_${part}.cu CONTENT [[
#include "cuda/gemm/kernel.cuh"
namespace nybble::impl::cuda {
@instances@}
]])
  target_sources(nybble_internal PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gemm_shape_${part}.cu)
endforeach()
