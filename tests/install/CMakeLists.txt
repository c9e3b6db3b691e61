include(GNUInstallDirs)

# Never built: it puts the examples into compile_commands.json, for clang-tidy and editors.
add_library(example_sources OBJECT EXCLUDE_FROM_ALL ../../examples/from_arrays.c ../../examples/multiply_layer.cpp)
target_link_libraries(example_sources PRIVATE nybble::nybble)

set(environment
  BUILD=${PROJECT_BINARY_DIR}
  EXAMPLES=${PROJECT_SOURCE_DIR}/examples
  WORK=${CMAKE_CURRENT_BINARY_DIR}/work
  BINDIR=${CMAKE_INSTALL_BINDIR}
  LIBDIR=${CMAKE_INSTALL_LIBDIR}
  INCLUDEDIR=${CMAKE_INSTALL_INCLUDEDIR}
  CMAKE=${CMAKE_COMMAND}
  CMAKE_GENERATOR=${CMAKE_GENERATOR}
  CC=${CMAKE_C_COMPILER}
  CXX=${CMAKE_CXX_COMPILER}
  SANITIZE=$<$<BOOL:${NYBBLE_SANITIZE}>:-fsanitize=address,undefined>)

# Each test is a function of the script.
function(add_install_test name)
  add_test(NAME Install.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed_tree.sh ${name})
  set_tests_properties(Install.${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 ${ARGN})
endfunction()

add_install_test(install_and_move FIXTURES_SETUP installed)
add_install_test(c_example_through_pkg_config FIXTURES_REQUIRED installed)
add_install_test(cpp_example_through_cmake FIXTURES_REQUIRED installed)
add_install_test(exports_only_the_c_api FIXTURES_REQUIRED installed)
add_install_test(loads_without_a_driver FIXTURES_REQUIRED installed)
if(NYBBLE_CLI)
  add_install_test(program_finds_its_library FIXTURES_REQUIRED installed)
  add_install_test(searches_no_current_folder FIXTURES_REQUIRED installed)
endif()
