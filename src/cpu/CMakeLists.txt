target_sources(nybble_internal PRIVATE dequantize.cpp device.cpp isa/portable.cpp kernels.cpp matmul.cpp routing.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(nybble_internal PRIVATE isa/amx.cpp isa/avx2.cpp isa/avx512.cpp isa/avxvnni.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(nybble_internal PRIVATE isa/neon.cpp isa/neondot.cpp)
endif()
