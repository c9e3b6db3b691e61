find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not ours to keep free of warnings, or to join.
set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
set(CMAKE_UNITY_BUILD OFF)
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS bindings.cpp)
target_link_libraries(_core PRIVATE nybble::nybble)

# The package is flat: the extension, the library and the program lie beside its Python files.
if(SKBUILD)
  set_target_properties(_core nybble_cli PROPERTIES INSTALL_RPATH $ORIGIN)
  set_property(TARGET nybble PROPERTY VERSION)  # a wheel holds no symbolic links
  set_property(TARGET nybble PROPERTY SOVERSION)
  install(TARGETS _core nybble nybble_cli DESTINATION nybble)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION nybble)

  # For Pythons from before nanobind's stable ABI, each given as its folder of headers.
  foreach(headers IN LISTS NYBBLE_OLDER_PYTHON_HEADERS)
    string(REGEX REPLACE ".*python3\\." 3 version ${headers})
    add_library(_core_${version} MODULE bindings.cpp ${NB_DIR}/src/nb_combined.cpp)
    target_include_directories(_core_${version} SYSTEM PRIVATE ${headers} ${NB_DIR}/include ${NB_DIR}/ext/robin_map/include)
    target_compile_options(_core_${version} PRIVATE -fno-strict-aliasing -Os)
    target_link_libraries(_core_${version} PRIVATE nybble::nybble)
    set_target_properties(_core_${version} PROPERTIES PREFIX "" OUTPUT_NAME _core
                          SUFFIX .cpython-${version}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.so)
    install(TARGETS _core_${version} DESTINATION nybble)
  endforeach()
  return()
endif()

# The same in the build folder, of links to the sources: PYTHONPATH=build/python imports it.
set(package ${CMAKE_CURRENT_BINARY_DIR}/nybble)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS nybble/*)
foreach(file IN LISTS files ITEMS ${PROJECT_BINARY_DIR}/nybble)
  cmake_path(GET file FILENAME name)
  if(NOT name STREQUAL __pycache__)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endif()
endforeach()
