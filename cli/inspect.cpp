#include <fmt/core.h>
#include <nybble/checkpoint.hpp>

#include <cstdio>
#include <map>
#include <optional>
#include <utility>

#include "commands.hpp"
#include "json.hpp"
#include "layers.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

struct Listed : Entry {
  std::optional<std::string> warning = {};
};

// Looking for a warning may also show that a layer cannot be read.
std::vector<Listed> list_entries(const Checkpoint& checkpoint) {
  std::vector<Listed> entries;
  for (const Entry& entry : checkpoint.entries()) {
    Listed& listed = entries.emplace_back(Listed{entry});
    try {
      if (entry.kind == EntryKind::layer) listed.warning = checkpoint.warning(entry.name);
    } catch (const Error& error) {
      listed.kind = EntryKind::unsupported;
      listed.problem = error.what();
    }
  }
  return entries;
}

// The tensors of an unsupported layer may not tell its shape.
bool has_known_shape(const Entry& entry) { return entry.kind != EntryKind::unsupported || !entry.shape.empty(); }

// One entry, or the sum of several.
struct Size {
  size_t entries = 0;
  double weights = 0;  // a damaged file's shapes may overflow any integer
  uint64_t bytes = 0;
  bool known = true;

  void add(const Entry& entry) {
    double product = 1;
    for (const int64_t dimension : entry.shape) product *= static_cast<double>(dimension);
    ++entries;
    weights += product;
    bytes += entry.bytes;
    known = known && has_known_shape(entry) && (entry.bytes != 0 || product == 0);
  }

  std::optional<double> bits_per_weight() const {
    return known && weights > 0 ? std::optional(8 * static_cast<double>(bytes) / weights) : std::nullopt;
  }
};

Size size_of(const Entry& entry) {
  Size size;
  size.add(entry);
  return size;
}

const char* name_of(EntryKind kind) {
  switch (kind) {
    case EntryKind::layer: return "layer";
    case EntryKind::dense: return "dense";
    default: return "unsupported";
  }
}

using Totals = std::map<std::pair<EntryKind, std::string>, Size>;

Totals totals_by_format(const std::vector<Listed>& entries) {
  Totals totals;
  for (const Entry& entry : entries) totals[{entry.kind, entry.format}].add(entry);
  return totals;
}

void add_size(Json& object, const Size& size) {
  const std::optional<double> bits = size.bits_per_weight();
  object["bytes"] = size.bytes;
  object["bits_per_weight"] = bits ? Json(*bits) : Json();
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json to_json(const std::string& path, const CheckpointInfo& info, const std::vector<Listed>& entries) {
  Json document{{"checkpoint", path},
                {"writer", text_or_null(info.writer)},
                {"problem", text_or_null(info.problem)},
                {"warnings", info.warnings},
                {"entries", Json::array()},
                {"totals", Json::array()}};
  for (const Listed& entry : entries) {
    Json object{{"name", entry.name},
                {"kind", name_of(entry.kind)},
                {"format", entry.format},
                {"shape", has_known_shape(entry) ? Json(entry.shape) : Json()}};
    add_size(object, size_of(entry));
    if (entry.kind == EntryKind::layer) {
      object["group_size"] = entry.group_size;
      object["has_bias"] = entry.has_bias;
    }
    if (entry.warning) object["warning"] = *entry.warning;
    if (entry.kind == EntryKind::unsupported) object["problem"] = entry.problem;
    document["entries"].push_back(std::move(object));
  }
  for (const auto& [key, size] : totals_by_format(entries)) {
    Json object{{"kind", name_of(key.first)}, {"format", key.second}, {"count", size.entries}};
    add_size(object, size);
    document["totals"].push_back(std::move(object));
  }
  return document;
}

std::string bits_cell(const Size& size) {
  const std::optional<double> bits = size.bits_per_weight();
  return bits ? fmt::format("{:.2f}", *bits) : "";
}

std::string bytes_cell(const Size& size) { return size.bytes != 0 ? format_bytes(size.bytes) : ""; }

std::string shape_cell(const Entry& entry) { return has_known_shape(entry) ? format_shape(entry.shape) : ""; }

std::string group_cell(const Entry& entry) {
  if (entry.kind != EntryKind::layer) return "";
  return entry.group_size == whole_row ? "row" : std::to_string(entry.group_size);
}

std::string note_cell(const Listed& entry) {
  if (entry.warning) return "warning: " + *entry.warning;
  switch (entry.kind) {
    case EntryKind::layer: return entry.has_bias ? "has a bias" : "";
    case EntryKind::dense: return "not quantized";
    default: return "unsupported: " + entry.problem;
  }
}

void print_tables(const std::vector<Listed>& entries) {
  constexpr auto right = Table::Align::right;
  Table table({{"name"}, {"format"}, {"shape", right}, {"group", right}, {"size", right}, {"bits", right}, {"note"}});
  for (const Listed& entry : entries) {
    const Size size = size_of(entry);
    table.add({entry.name, entry.format, shape_cell(entry), group_cell(entry), bytes_cell(size), bits_cell(size),
               note_cell(entry)});
  }
  table.print();

  Table totals({{"in all"}, {"format"}, {"size", right}, {"bits per weight", right}});
  for (const auto& [key, size] : totals_by_format(entries)) {
    const std::string noun =
        key.first == EntryKind::layer ? "quantized layer" : name_of(key.first) + std::string(" tensor");
    totals.add({format_count(size.entries, noun), key.second, bytes_cell(size), bits_cell(size)});
  }
  fmt::print("\n");
  totals.print();
}

void print_writer(const CheckpointInfo& info) {
  fmt::print("\nwriter: {}\n", info.writer.empty() ? "not named" : printable(info.writer));
  if (!info.problem.empty()) fmt::print("problem: {}\n", printable(info.problem));
}

}  // namespace

void run_inspect(const InspectArguments& arguments) {
  const Checkpoint checkpoint(arguments.checkpoint);
  const std::vector<Listed> entries = list_entries(checkpoint);
  if (arguments.json) {
    print_json(to_json(arguments.checkpoint, checkpoint.info(), entries));
  } else if (entries.empty()) {
    fmt::print("{} holds no tensors.\n", printable(arguments.checkpoint));
  } else {
    print_tables(entries);
    print_writer(checkpoint.info());
    std::fflush(stdout);
    print_checkpoint_warnings(checkpoint);
  }
}

}  // namespace nybble::cli
