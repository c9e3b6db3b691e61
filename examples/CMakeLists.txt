# A project of its own, as yours would be:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<where nybble is installed>
cmake_minimum_required(VERSION 3.22)
project(nybble_examples LANGUAGES C CXX)

find_package(nybble 0.1 REQUIRED)

add_executable(from_arrays from_arrays.c)
target_link_libraries(from_arrays PRIVATE nybble::nybble)

add_executable(multiply_layer multiply_layer.cpp)
target_link_libraries(multiply_layer PRIVATE nybble::nybble)
