#include "formats/checkpoint.hpp"

#include "api/boundary.hpp"
#include "formats/importance.hpp"

using namespace nybble::impl;

struct nybble_checkpoint {
  formats::Checkpoint checkpoint;
  formats::ImportanceEstimator importance{checkpoint};
};

namespace {

const formats::Checkpoint& checkpoint_of(const nybble_checkpoint* handle) {
  return not_null("the checkpoint", handle)->checkpoint;
}

nybble_entry to_c(const formats::Entry& entry) {
  return {.struct_size = sizeof(nybble_entry),
          .kind = entry.kind(),
          .name = entry.name.c_str(),
          .format = entry.layer.format.c_str(),
          .problem = entry.problem ? entry.problem->what() : nullptr,
          .shape = entry.layer.shape.data(),
          .rank = entry.layer.shape.size(),
          .group_size = entry.layer.group_size,
          .bytes = entry.bytes,
          .has_bias = entry.bias != nullptr,
          .data = entry.dense != nullptr ? entry.dense->data : nullptr};
}

nybble_checkpoint_info info_of(const formats::Checkpoint& checkpoint) {
  const formats::Writer& writer = checkpoint.writer();
  return {.struct_size = sizeof(nybble_checkpoint_info),
          .writer = writer.name.empty() ? nullptr : writer.name.c_str(),
          .problem = writer.problem ? writer.problem->what() : nullptr,
          .warnings = checkpoint.warnings().data(),
          .warning_count = checkpoint.warnings().size()};
}

}  // namespace

nybble_status nybble_checkpoint_open(const char* path, nybble_checkpoint** checkpoint) {
  return create(checkpoint, [&] { return formats::Checkpoint(not_null("the path", path)); });
}

void nybble_checkpoint_free(nybble_checkpoint* checkpoint) { delete checkpoint; }

nybble_status nybble_checkpoint_describe(const nybble_checkpoint* checkpoint, nybble_checkpoint_info* info) {
  return guarded([&] { write_struct("the info", info, info_of(checkpoint_of(checkpoint))); });
}

nybble_status nybble_checkpoint_entry_count(const nybble_checkpoint* checkpoint, size_t* count) {
  return guarded([&] { *not_null("the pointer for the count", count) = checkpoint_of(checkpoint).entries().size(); });
}

nybble_status nybble_checkpoint_entry(const nybble_checkpoint* checkpoint, size_t position, nybble_entry* entry) {
  return guarded([&] {
    const auto entries = checkpoint_of(checkpoint).entries();
    require(position < entries.size(), "the position is {}; the checkpoint has {} entries", position, entries.size());
    write_struct("the entry", entry, to_c(entries[position]));
  });
}

nybble_status nybble_checkpoint_find(const nybble_checkpoint* checkpoint, const char* name, nybble_entry* entry) {
  return guarded(
      [&] { write_struct("the entry", entry, to_c(checkpoint_of(checkpoint).find(not_null("the name", name)))); });
}

nybble_status nybble_checkpoint_layer(const nybble_checkpoint* checkpoint, const char* name,
                                      const nybble_threads* threads, nybble_matrix** matrix) {
  return create(matrix, [&] {
    return checkpoint_of(checkpoint).read_layer(not_null("the name", name), std::nullopt, read_threads(threads));
  });
}

nybble_status nybble_checkpoint_expert(const nybble_checkpoint* checkpoint, const char* name, int64_t expert,
                                       const nybble_threads* threads, nybble_matrix** matrix) {
  return create(matrix, [&] {
    return checkpoint_of(checkpoint).read_layer(not_null("the name", name), expert, read_threads(threads));
  });
}

nybble_status nybble_checkpoint_warning(const nybble_checkpoint* checkpoint, const char* name, const char** warning) {
  return guarded([&] {
    *not_null("the pointer for the warning", warning) = checkpoint_of(checkpoint).warning(not_null("the name", name));
  });
}

nybble_status nybble_checkpoint_read_tensor(const nybble_checkpoint* checkpoint, const char* name,
                                            const nybble_view* values, const nybble_threads* threads) {
  return guarded([&] {
    checkpoint_of(checkpoint)
        .read_tensor(not_null("the name", name), read_view("the values' view", values, Types::with_f64),
                     read_threads(threads));
  });
}

nybble_status nybble_checkpoint_bias(const nybble_checkpoint* checkpoint, const char* name, const nybble_view* bias) {
  return guarded([&] {
    checkpoint_of(checkpoint)
        .read_bias(not_null("the name", name), read_view("the bias's view", bias, Types::with_f64));
  });
}

nybble_status nybble_checkpoint_importance(const nybble_checkpoint* checkpoint, const char* name,
                                           const nybble_view* importance, const nybble_threads* threads) {
  return guarded([&] {
    const View view = read_view("the importance", importance);
    std::vector<float> values =
        not_null("the checkpoint", checkpoint)->importance.estimate(not_null("the name", name), read_threads(threads));
    require_shape("the importance", view, 1, std::ssize(values));
    convert({reinterpret_cast<std::byte*>(values.data()), DType::f32, 1, view.columns, view.columns}, view);
  });
}
