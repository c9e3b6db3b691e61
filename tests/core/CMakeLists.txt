nybble_add_test(core_test
  SOURCES
    api_test.cpp
    harness_test.cpp
    matrix_test.cpp
    quantize_test.cpp
    view_test.cpp
  LIBRARIES nybble_harness)
target_compile_definitions(core_test PRIVATE NYBBLE_SANITIZED=$<BOOL:${NYBBLE_SANITIZE}>)
