#include "layers.hpp"

#include <map>
#include <tuple>

#include "error.hpp"
#include "text.hpp"

namespace nybble::cli {

void print_checkpoint_warnings(const Checkpoint& checkpoint) {
  for (const std::string& warning : checkpoint.info().warnings) print_warning(warning);
}

void print_layer_warning(const Checkpoint& checkpoint, const std::string& name) {
  if (const auto warning = checkpoint.warning(name)) print_warning(fmt::format("{}: {}", name, *warning));
}

std::vector<DistinctLayer> distinct_layers(const Checkpoint& checkpoint) {
  print_checkpoint_warnings(checkpoint);
  std::vector<DistinctLayer> layers;
  std::map<std::tuple<std::vector<int64_t>, std::string, int64_t, uint64_t>, size_t> positions;
  std::vector<Entry> unsupported;
  for (const Entry& entry : checkpoint.entries()) {
    if (entry.kind == EntryKind::unsupported) unsupported.push_back(entry);
    if (entry.kind != EntryKind::layer) continue;
    const auto [found, is_new] =
        positions.try_emplace({entry.shape, entry.format, entry.group_size, entry.bytes}, layers.size());
    if (is_new) {
      layers.push_back({entry});
      print_layer_warning(checkpoint, entry.name);
    }
    ++layers[found->second].count;
  }
  if (!unsupported.empty()) {
    print_warning(fmt::format("leaving out {}; the first is {}: {}",
                              format_count(unsupported.size(), "unsupported tensor"), unsupported[0].name,
                              unsupported[0].problem));
  }
  if (layers.empty())
    fail("the checkpoint has no quantized layer that nybble reads; `nybble inspect` shows what it holds");
  return layers;
}

}  // namespace nybble::cli
