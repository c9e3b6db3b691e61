# What this machine has for CUDA: `gpus` lists the architectures of its GPUs, and CMAKE_CUDA_COMPILER is a recent nvcc.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE gpus ERROR_QUIET)
string(REGEX MATCHALL "(^|\n)[0-9]+\\.[0-9]" gpus "${gpus}")
list(TRANSFORM gpus REPLACE "[.\n]" "")
list(REMOVE_DUPLICATES gpus)
list(FILTER gpus INCLUDE REGEX "^(75|[89].|1..)$")

# The one on the path may be a distribution's old one, with a newer toolkit beside it.
if(NOT CMAKE_CUDA_COMPILER)
  foreach(candidate $ENV{CUDACXX} nvcc /usr/local/cuda/bin/nvcc)
    execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE said ERROR_QUIET)
    if(said MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.5)
      set(CMAKE_CUDA_COMPILER ${candidate} CACHE STRING "CUDA compiler" FORCE)
      break()
    endif()
  endforeach()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED NYBBLE_CUDA)
  set(notice "nybble is being built without CUDA: no nvcc of CUDA 12.5 or later was found.")
  if(gpus)
    string(APPEND notice " It will not use this machine's GPU. Install nybble's wheel, or install the CUDA toolkit and"
                         " build in a clean folder.")
  endif()
  message(NOTICE "${notice}")
  if(gpus AND SKBUILD)  # pip shows a build's output only if it fails
    execute_process(COMMAND ${CMAKE_COMMAND} -E echo "\n${notice}" OUTPUT_FILE /dev/tty ERROR_QUIET)
  endif()
endif()
