# The libraries come from the system. Only under pip, which downloads anyway, are missing ones fetched from their makers.
include(FetchContent)

function(find_or_fetch package least_version headers url sha256)
  if(NOT SKBUILD)
    find_package(${package} ${least_version} REQUIRED)
    return()
  endif()
  find_package(${package} ${least_version} QUIET)
  if(${package}_FOUND)
    return()
  endif()
  # Their headers are enough, so their own builds are passed over.
  FetchContent_Declare(${package} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(${package})
  string(TOLOWER ${package} name)
  add_library(${headers} INTERFACE IMPORTED)
  target_include_directories(${headers} INTERFACE ${${name}_SOURCE_DIR}/include)
endfunction()

find_or_fetch(fmt 9 fmt::fmt-header-only https://github.com/fmtlib/fmt/archive/12.2.0.tar.gz
              8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0)
find_or_fetch(nlohmann_json 3 nlohmann_json::nlohmann_json https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
              4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
if(NYBBLE_CLI)
  find_or_fetch(CLI11 2.1 CLI11::CLI11 https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
                46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(SKBUILD)  # a wheel cannot count on the system's
  set(fmt_library fmt::fmt-header-only)
  target_compile_definitions(${fmt_library} INTERFACE FMT_HEADER_ONLY=1)
else()
  set(fmt_library fmt::fmt)
endif()
