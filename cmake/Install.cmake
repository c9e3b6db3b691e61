# Everything installed refers to the rest by relative paths, so the tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(DIRECTORY include/nybble TYPE INCLUDE)
install(TARGETS nybble EXPORT nybble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE TYPE DOC)

if(NYBBLE_CLI)
  file(RELATIVE_PATH program_to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  # One search path serves both trees. Otherwise CMake pads the build tree's with empty entries, which mean the
  # current folder.
  set_property(TARGET nybble_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN $ORIGIN/${program_to_library})
  set_target_properties(nybble nybble_cli PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS nybble_cli)
endif()

# The library's own dependencies are private, so the exported target is the whole package.
target_compile_features(nybble INTERFACE cxx_std_20)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleTargets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/nybbleConfig.cmake ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH library_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/nybble.pc.in nybble.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nybble.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
