# The planner is plain C++, so its tests need no OpenCL.
target_sources(nybble_internal PRIVATE plan.cpp)

if(NOT NYBBLE_OPENCL)
  target_sources(nybble_internal PRIVATE absent.cpp)
  return()
endif()

add_library(nybble_opencl_driver INTERFACE)
target_include_directories(nybble_opencl_driver SYSTEM INTERFACE ${NYBBLE_OPENCL_HEADERS})
target_link_libraries(nybble_opencl_driver INTERFACE ${CMAKE_DL_LIBS})

target_sources(nybble_internal PRIVATE buffers.cpp calls.cpp device.cpp discovery.cpp launch.cpp programs.cpp)
target_link_libraries(nybble_internal PUBLIC nybble_opencl_driver)

# Each file becomes a string of its name. `#line` keeps the compiler's log pointing at the files.
set(strings "")
foreach(file arguments.h elements.cl dequantizer.cl gemv.cl gemm.cl dequantize.cl routing.cl)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels/${file})
  file(READ kernels/${file} text)
  string(REPLACE "." "_" name ${file})
  string(APPEND strings "constexpr const char* ${name} = R\"cl(#line 1 \"${file}\"\n${text})cl\";\n")
endforeach()
file(CONFIGURE OUTPUT kernel_sources.hpp CONTENT "@strings@" @ONLY)
target_include_directories(nybble_internal PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
