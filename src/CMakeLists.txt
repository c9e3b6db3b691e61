# Everything but the C entry points, as an archive that the unit tests can link too.
add_library(nybble_internal STATIC
  core/arrays.cpp
  core/blob_writer.cpp
  core/column_map.cpp
  core/cpu_quota.cpp
  core/forced_plan.cpp
  core/forked.cpp
  core/format.cpp
  core/gate.cpp
  core/host_memory.cpp
  core/matrix.cpp
  core/operation.cpp
  core/packed.cpp
  core/quantize.cpp
  core/routing.cpp
  core/slice.cpp
  core/threads.cpp
  core/tiles.cpp
  core/view.cpp
  core/wide_codes.cpp)
target_include_directories(nybble_internal PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(nybble_internal PUBLIC NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_internal PUBLIC ${fmt_library} PRIVATE OpenMP::OpenMP_CXX)

# A blob is attached only by a build that would have laid it out alike. Comments and spacing do not count.
set(layout_sources "")
foreach(pattern */layout/* core/column_map core/format core/gate core/packed core/slice core/stamp core/tiles core/wide_codes)
  file(GLOB found ${pattern}.?pp)
  if(NOT found)
    message(FATAL_ERROR "The hash of the layouts covers ${pattern}, which matches no file")
  endif()
  list(APPEND layout_sources ${found})
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${layout_sources})
set(layouts_hash ${PROJECT_VERSION})
foreach(source IN LISTS layout_sources)
  file(READ ${source} text)
  string(REGEX REPLACE "//[^\n]*|[ \t\r\n]+" "" text "${text}")
  string(SHA1 layouts_hash "${layouts_hash}${text}")
endforeach()
set_source_files_properties(core/packed.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_LAYOUTS_HASH="${layouts_hash}")

add_library(nybble SHARED
  api/checkpoint.cpp
  api/device.cpp
  api/experts.cpp
  api/matmul.cpp
  api/matrix.cpp
  api/norm.cpp
  api/packed.cpp
  api/types.cpp)
add_library(nybble::nybble ALIAS nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(nybble PRIVATE nybble_internal)
target_link_options(nybble PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
set_target_properties(nybble PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(formats)
add_subdirectory(opencl)

# In a unity build, each folder is one file. Instruction sets have their own targets, and the planners share names.
get_target_property(sources nybble_internal SOURCES)
list(FILTER sources EXCLUDE REGEX "_(model|planner).cpp$")
foreach(folder core cpu cuda/[a-z]+ formats opencl writers)
  set(group ${sources})
  list(FILTER group INCLUDE REGEX "(^|/)${folder}/[^/]*.cpp$")
  string(REGEX MATCH "[a-z]+" name ${folder})
  set_source_files_properties(${group} PROPERTIES UNITY_GROUP ${name})
endforeach()
set_target_properties(nybble_internal PROPERTIES UNITY_BUILD_MODE GROUP)
