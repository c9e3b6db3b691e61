// Output for programs.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace nybble::cli {

using Json = nlohmann::ordered_json;

// Pure ASCII, so safe on a terminal too. Bytes that are not UTF-8 become U+FFFD.
inline void print_json(const Json& document) {
  fmt::print("{}\n", document.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

}  // namespace nybble::cli
