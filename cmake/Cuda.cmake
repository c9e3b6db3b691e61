# Without a choice from the user, build for the GPUs in this machine, or else for one of each generation.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  list(TRANSFORM gpus REPLACE "^90$" "90a-real" OUTPUT_VARIABLE architectures)  # for wgmma
  if(NOT gpus)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
    set(architectures 75-real 80-real 90a-real)
    if(known MATCHES sm_120 AND NOT NYBBLE_TESTS)
      list(APPEND architectures 100 120-real)
    else()
      list(APPEND architectures 90-virtual)  # which later GPUs translate
    endif()
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures")
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)

if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which learned nvcc's flag for C++20; Debian 12 has 3.25.1
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The static runtime looks for the driver only when it is first called, so the library loads where there is none.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

# Kernels share constexpr layout arithmetic with the host. A spill is a silent slowdown, so it is made a warning.
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")
# The kernels are most of the library, and much alike.
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
