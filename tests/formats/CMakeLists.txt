nybble_add_test(formats_test
  SOURCES
    checkpoint_test.cpp
    compressed_tensors_test.cpp
    gguf_test.cpp
    gguf_types_test.cpp
    gptq_awq_test.cpp
    memory_test.cpp
    packings_test.cpp
    published_test.cpp
    safetensors_test.cpp
  LIBRARIES nybble_harness nybble_internal nybble_test_support)
