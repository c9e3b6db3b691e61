# Everything but the C entry points, as an archive that the unit tests can link too.
add_library(nybble_internal STATIC
  core/column_map.cpp
  core/forced_plan.cpp
  core/matrix.cpp
  core/operation.cpp
  core/packed.cpp
  core/quantize.cpp
  core/slice.cpp
  core/threads.cpp
  core/view.cpp
  cpu/device.cpp
  cpu/layout.cpp
  cpu/portable.cpp)
target_include_directories(nybble_internal PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(nybble_internal PUBLIC NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_internal PUBLIC fmt::fmt PRIVATE OpenMP::OpenMP_CXX)

add_library(nybble SHARED
  api/device.cpp
  api/matmul.cpp
  api/matrix.cpp
  api/packed.cpp
  api/types.cpp)
add_library(nybble::nybble ALIAS nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(nybble PRIVATE nybble_internal)
target_link_options(nybble PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
set_target_properties(nybble PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_subdirectory(cuda)
add_subdirectory(formats)
