add_library(nybble_test_support STATIC model_files.cpp)
target_include_directories(nybble_test_support PUBLIC ..)
target_link_libraries(nybble_test_support PUBLIC nybble::nybble PRIVATE fmt::fmt)
