// What each key of a writer's config is to nybble. Keys are patterns, as in config.hpp, and cover all that is nested in
// them. A pattern that starts with `*` fits only the name of a module.
#pragma once

#include <span>

#include "formats/model.hpp"

namespace nybble::impl::formats {

// Of a key that is set, unless to one of the accepted values.
struct Refusal {
  std::string_view key;
  std::string_view reason;
  std::string_view accepted = {};
};

inline constexpr std::string_view needs_rotation =
    "the inputs or outputs of layers must be rotated as the model runs, which is more than a product";
inline constexpr std::string_view unknown_layout = "nybble does not know how such weights are stored";

struct KeyTable {
  std::vector<std::string_view> used = {};
  std::vector<std::string_view> harmless = {};  // these cannot change a product, or the tensors tell the same
  std::vector<Refusal> refused = {};
};

// Throws the first refusal that applies.
void require_no_refusal(const Config& config, const KeyTable& table);

// Names the keys that are set and are in none of the tables, if there are any.
std::optional<std::string> warn_of_unknown_keys(const Model& model, std::span<const KeyTable* const> tables);

}  // namespace nybble::impl::formats
