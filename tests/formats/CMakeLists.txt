nybble_add_test(formats_test
  SOURCES
    auto_round_test.cpp
    checkpoint_test.cpp
    comfy_test.cpp
    compressed_tensors_test.cpp
    gguf_test.cpp
    gguf_types_test.cpp
    gptq_awq_test.cpp
    importance_test.cpp
    memory_test.cpp
    packings_test.cpp
    published_test.cpp
    quark_test.cpp
    safetensors_test.cpp
    torchao_test.cpp
    wide_test.cpp writers_test.cpp
  LIBRARIES nybble_harness nybble_internal nybble_test_support)
