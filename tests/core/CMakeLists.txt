nybble_add_test(core_test
  SOURCES
    api_test.cpp
    cpu_quota_test.cpp
    harness_test.cpp
    matrix_test.cpp
    quantize_test.cpp
    view_test.cpp
  LIBRARIES nybble_harness nybble_internal)
target_compile_definitions(core_test PRIVATE NYBBLE_SANITIZED=$<BOOL:${NYBBLE_SANITIZE}>)

# The sanitizers stand in for the allocator themselves.
if(NOT NYBBLE_SANITIZE)
  nybble_add_test(allocation_test SOURCES allocation_test.cpp LIBRARIES nybble_harness)
endif()
