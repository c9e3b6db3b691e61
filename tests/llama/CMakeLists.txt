find_library(ggml_library ggml PATHS ${NYBBLE_LLAMA_PROGRAMS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(ggml_base_library ggml-base PATHS ${NYBBLE_LLAMA_PROGRAMS} NO_DEFAULT_PATH NO_CACHE REQUIRED)

nybble_add_test(llama_test SOURCES backend_test.cpp LIBRARIES ${ggml_library} ${ggml_base_library} ${CMAKE_DL_LIBS})
target_include_directories(llama_test SYSTEM PRIVATE $<TARGET_PROPERTY:ggml-nybble,INCLUDE_DIRECTORIES>)
set_source_files_properties(backend_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            "BACKEND_PATH=\"$<TARGET_FILE:ggml-nybble>\";PROGRAMS=\"${NYBBLE_LLAMA_PROGRAMS}\"")
add_dependencies(llama_test ggml-nybble)

# It also succeeds if the backend was not loaded, or took nothing.
add_test(NAME test-backend-ops COMMAND ${NYBBLE_LLAMA_PROGRAMS}/test-backend-ops test -o MUL_MAT,MUL_MAT_ID)
set_tests_properties(test-backend-ops PROPERTIES ENVIRONMENT GGML_BACKEND_PATH=$<TARGET_FILE:ggml-nybble>
                     PASS_REGULAR_EXPRESSION "[1-9][0-9]* tests passed\n *Backend nybble[^\n]*OK")
