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
  common/add_slices.cu
  common/prepare_x.cu
  common/round_x.cu
  driver/current_device.cpp
  driver/entry_points.cpp
  driver/launch.cpp
  driver/tensor_map.cpp
  fallback/kernel.cu
  gemm/launch.cpp
  gemv/kernel.cu
  moe/combine.cu
  moe/place_rows.cu
  moe/round_rows.cu
  moe/sort.cu
  norm/kernel.cu
  runtime/device.cpp
  runtime/gpu.cu
  runtime/products.cpp)
target_link_libraries(nybble_internal PRIVATE CUDA::cudart_static)
target_compile_definitions(nybble_internal PRIVATE
  NYBBLE_ALL_PATHS=$<OR:$<BOOL:${NYBBLE_TESTS}>,$<BOOL:${NYBBLE_BENCHMARKS}>>)

# The entries of gemm_shapes compile side by side, in files that each take about as long as the largest entry.
foreach(part 12 0_1_2 3_4_5_13 6_7 8_9_10_11 19_20_21 14_15_16 17_18 22_23_24 25_26_27)
  string(REGEX REPLACE "([0-9]+)_?" "template std::vector<GemmKernel> instantiate_gemm<\\1>();\n" instances ${part})
  file(CONFIGURE OUTPUT gemm_shape_${part}.cu CONTENT [[
#include "cuda/gemm/kernel.cuh"
namespace nybble::impl::cuda {
@instances@}
]])
  target_sources(nybble_internal PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gemm_shape_${part}.cu)
endforeach()
