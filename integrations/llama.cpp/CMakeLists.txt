# ggml installs none of the headers that a backend needs, so they come from its source. Its functions come from the
# program that loads the backend, so that there is never a second ggml in the process.
find_path(ggml_root src/ggml-backend-impl.h PATHS ${NYBBLE_GGML_SOURCE} PATH_SUFFIXES ggml NO_DEFAULT_PATH NO_CACHE)
if(NOT ggml_root)
  message(FATAL_ERROR "NYBBLE_GGML_SOURCE is ${NYBBLE_GGML_SOURCE}, which is the source of neither ggml nor llama.cpp")
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml_root}/CMakeLists.txt)
file(STRINGS ${ggml_root}/CMakeLists.txt ggml_version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) [0-9]+\\)")
list(TRANSFORM ggml_version REPLACE "[^0-9]" "")
list(JOIN ggml_version . ggml_version)

add_library(ggml-nybble MODULE backend.cpp blocks.cpp compatibility.cpp products.cpp weights.cpp)
target_include_directories(ggml-nybble SYSTEM PRIVATE ${ggml_root}/include ${ggml_root}/src)
target_compile_definitions(ggml-nybble PRIVATE NYBBLE_GGML_VERSION="${ggml_version}")
target_link_libraries(ggml-nybble PRIVATE nybble::nybble)
set_target_properties(ggml-nybble PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

include(GNUInstallDirs)
install(TARGETS ggml-nybble LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
