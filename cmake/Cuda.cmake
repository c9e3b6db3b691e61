# Without a choice from the user, build for the GPUs in this machine, or else for one of each generation.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "(^|\n)[0-9]+\\.[0-9]" capabilities "${capabilities}")
  list(TRANSFORM capabilities REPLACE "[.\n]" "")
  list(REMOVE_DUPLICATES capabilities)
  list(FILTER capabilities INCLUDE REGEX "^(75|[89].|1..)$")
  list(TRANSFORM capabilities REPLACE "^90$" "90a-real")  # for wgmma
  if(NOT capabilities)
    set(capabilities 75-real 80-real 90a-real 90-virtual)  # later GPUs translate the last
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${capabilities} CACHE STRING "CUDA architectures")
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
