#include "formats/model.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "formats/gguf.hpp"
#include "formats/safetensors.hpp"

namespace nybble::impl::formats {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const MappedFile> map(const fs::path& path) { return std::make_shared<const MappedFile>(path); }

// Hidden files are left out: macOS puts a "._model.safetensors" beside what it copies.
std::vector<std::string> names_ending_in(std::string_view ending, const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with(ending) && !name.starts_with('.')) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> index_names(const fs::path& folder) {
  return names_ending_in(".safetensors.index.json", folder);
}

// What the index promises and a shard cannot give is listed with the reason, and the other shards still serve.
Model read_shards(const std::shared_ptr<const MappedFile>& index_file, const ShardIndex& index,
                  const fs::path& folder) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index) shards.insert(shard);

  Model model;
  Tensors& tensors = model.tensors;
  std::map<std::string, Error> failures;
  for (const std::string& shard : shards) {
    Tensors held;
    try {
      held = read_safetensors(map(folder / shard), &model.metadata);
    } catch (const Error& error) {
      failures.emplace(shard, error);
    }
    for (auto& [name, tensor] : held) {
      const auto listed = index.find(name);
      if (listed == index.end() || listed->second == shard) add_tensor(tensors, std::move(tensor));
    }
  }
  if (failures.size() == shards.size()) throw Error(failures.begin()->second);

  for (const auto& [name, shard] : index) {
    if (tensors.contains(name)) continue;
    const Error problem = failures.contains(shard)
                              ? failures.at(shard)
                              : Error(NYBBLE_BAD_FILE, fmt::format("{} puts tensor '{}' in {}, which lacks it",
                                                                   index_file->name(), name, shard));
    add_tensor(tensors, {.name = name, .problem = problem, .file = index_file});
  }
  return model;
}

Model read_single(const std::shared_ptr<const MappedFile>& file) {
  Model model;
  model.tensors = read_safetensors(file, &model.metadata);
  return model;
}

Model with_config(Model model, const fs::path& folder) {
  model.config = Config(folder);
  return model;
}

std::string part_ending(int part, int parts) { return fmt::format("-{:05}-of-{:05}.gguf", part + 1, parts); }

// Nothing lists what a part holds, and it may be a bias or a scale of any layer. So one that is missing fails the
// whole.
Model read_gguf_parts(const std::shared_ptr<const MappedFile>& file) {
  GgufFile named = read_gguf(file);
  if (named.parts <= 1)
    return {.tensors = std::move(named.tensors), .metadata = std::move(named.metadata), .is_gguf = true};
  const std::string ending = part_ending(named.part, named.parts);
  if (!file->name().ends_with(ending)) {
    fail(NYBBLE_BAD_FILE, "{} is one of {} parts; for the others to be found, its name must end in {}", file->name(),
         named.parts, ending);
  }
  const std::string stem = file->name().substr(0, file->name().size() - ending.size());
  Model model{.is_gguf = true};
  for (int part = 0; part < named.parts; ++part) {
    const std::string name = stem + part_ending(part, named.parts);
    GgufFile held = read_gguf(part == named.part ? file : map(name));
    if (held.part != part || held.parts != named.parts) {
      fail(NYBBLE_BAD_FILE, "{} says that it is part {} of {}", name, held.part + 1, held.parts);
    }
    for (auto& [key, tensor] : held.tensors) add_tensor(model.tensors, std::move(tensor));
    model.metadata.merge(held.metadata);
  }
  return model;
}

// The parts of a split model differ only in the first number of NAME-00001-of-00003.EXTENSION.
struct PartName {
  explicit PartName(const std::string& name) : model(name) {
    const size_t at = name.rfind("-of-");
    constexpr size_t digits = 5;
    if (at == std::string::npos || at < digits) return;
    std::from_chars(name.data() + at + 4, name.data() + name.size(), parts);
    if (parts > 0) model.erase(at - digits, digits);
  }

  std::string model;
  size_t parts = 0;
};

// With no index to say what a file should hold, one that is missing or cannot be read fails the whole.
Model read_unindexed(const std::vector<std::string>& files, const fs::path& folder) {
  std::map<std::string, size_t> found;
  for (const std::string& file : files) ++found[PartName(file).model];
  Model model;
  for (const std::string& file : files) {
    if (const PartName part(file); found[part.model] < part.parts) {
      fail(NYBBLE_BAD_FILE, "{} is one of {} shards, but its folder has only {} of them, and no index", file,
           part.parts, found[part.model]);
    }
    for (auto& [name, tensor] : read_safetensors(map(folder / file), &model.metadata)) {
      add_tensor(model.tensors, std::move(tensor));
    }
  }
  return model;
}

const char* hint_for_empty(const fs::path& folder) {
  if (is_directory(folder / "snapshots")) return "; in a Hugging Face cache, name one of the folders in its snapshots";
  if (!names_ending_in(".incomplete", folder).empty()) return "; a download has not finished";
  if (!names_ending_in(".bin", folder).empty())
    return "; PyTorch's .bin files are not read, so convert them to safetensors";
  return "";
}

Model open_file(const fs::path& path) {
  const auto file = map(path);
  if (is_gguf(*file) || path.extension() == ".gguf") return read_gguf_parts(file);

  const fs::path folder = path.parent_path();
  for (const std::string& name : index_names(folder)) {
    const auto index_file = map(folder / name);
    const ShardIndex index = read_shard_index(*index_file);
    const std::string shard = path.filename().string();
    if (std::ranges::any_of(index, [&](const auto& listed) { return listed.second == shard; })) {
      return with_config(read_shards(index_file, index, folder), folder);
    }
  }
  const PartName part(path.filename().string());
  if (part.parts <= 1 || path.extension() != ".safetensors") return with_config(read_single(file), folder);
  std::vector<std::string> shards = names_ending_in(".safetensors", folder);
  std::erase_if(shards, [&](const std::string& name) { return PartName(name).model != part.model; });
  return with_config(read_unindexed(shards, folder), folder);
}

Model open_folder(const fs::path& folder) {
  if (const fs::path whole = folder / "model.safetensors"; exists(whole)) return open_file(whole);

  if (const auto indexes = index_names(folder); !indexes.empty()) {
    const fs::path usual = folder / "model.safetensors.index.json";
    if (indexes.size() > 1 && !exists(usual)) {
      fail(NYBBLE_BAD_FILE, "{} holds several models ({}); name a file of one", folder.string(),
           fmt::join(indexes, ", "));
    }
    const auto index_file = map(exists(usual) ? usual : folder / indexes[0]);
    return with_config(read_shards(index_file, read_shard_index(*index_file), folder), folder);
  }

  if (const auto files = names_ending_in(".safetensors", folder); !files.empty()) {
    return with_config(read_unindexed(files, folder), folder);
  }

  auto files = names_ending_in(".gguf", folder);
  const auto same_model = [](const auto& a, const auto& b) { return PartName(a).model == PartName(b).model; };
  files.erase(std::unique(files.begin(), files.end(), same_model), files.end());
  if (files.empty())
    fail(NYBBLE_NOT_FOUND, "{} holds no .safetensors or .gguf file{}", folder.string(), hint_for_empty(folder));
  if (files.size() > 1) {
    fail(NYBBLE_BAD_FILE, "{} holds several GGUF files ({}); name one", folder.string(), fmt::join(files, ", "));
  }
  return open_file(folder / files[0]);
}

}  // namespace

bool Model::has_layer(const std::string& name) const {
  return tensors.contains(name + ".weight") || tensors.contains(name + ".qweight") ||
         tensors.contains(name + ".weight_packed");
}

bool Model::has_part(std::string_view part) const {
  const std::string ending = fmt::format(".{}", part);
  return std::ranges::any_of(tensors, [&](const auto& named) { return named.first.ends_with(ending); });
}

std::vector<std::string_view> Model::metadata_under(const std::string& key) const {
  std::vector<std::string_view> texts;
  for (auto at = metadata.lower_bound({key, ""}); at != metadata.end() && at->first == key; ++at) {
    texts.emplace_back(at->second);
  }
  return texts;
}

Model open_model(const fs::path& path) {
  try {
    return is_directory(path) ? open_folder(path) : open_file(path);
  } catch (const fs::filesystem_error& error) {
    fail(NYBBLE_BAD_FILE, "cannot read {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace nybble::impl::formats
