#pragma once

#include <nybble/checkpoint.h>
#include <nybble/matrix.hpp>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace nybble {

enum class EntryKind : nybble_entry_kind {
  layer = NYBBLE_ENTRY_LAYER,
  dense = NYBBLE_ENTRY_DENSE,
  unsupported = NYBBLE_ENTRY_UNSUPPORTED
};

// See nybble_entry.
struct Entry {
  // Of a layer.
  int64_t experts() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t n() const { return shape.at(shape.size() - 2); }
  int64_t k() const { return shape.at(shape.size() - 1); }

  EntryKind kind = EntryKind::unsupported;
  std::string name;
  std::string format;
  std::string problem;
  std::vector<int64_t> shape;
  int64_t group_size = whole_row;
  uint64_t bytes = 0;
  bool has_bias = false;
  const void* data = nullptr;  // valid while the checkpoint lives
};

// See nybble_checkpoint_info. A text that is null there is empty here.
struct CheckpointInfo {
  std::string writer;
  std::string problem;
  std::vector<std::string> warnings;
};

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path)
      : handle_(detail::make(nybble_checkpoint_free, nybble_checkpoint_open, path.c_str())) {}

  CheckpointInfo info() const {
    const auto info =
        detail::receive<nybble_checkpoint_info>(NYBBLE_CHECKPOINT_INFO_INIT, nybble_checkpoint_describe, handle());
    return {info.writer != nullptr ? info.writer : "",
            info.problem != nullptr ? info.problem : "",
            {info.warnings, info.warnings + info.warning_count}};
  }

  std::vector<Entry> entries() const {
    std::vector<Entry> all(detail::receive<size_t>(0, nybble_checkpoint_entry_count, handle()));
    for (size_t i = 0; i < all.size(); ++i) {
      all[i] = from_c(detail::receive<nybble_entry>(NYBBLE_ENTRY_INIT, nybble_checkpoint_entry, handle(), i));
    }
    return all;
  }

  Entry find(const std::string& name) const {
    return from_c(detail::receive<nybble_entry>(NYBBLE_ENTRY_INIT, nybble_checkpoint_find, handle(), name.c_str()));
  }

  QuantizedMatrix layer(const std::string& name, const Threads& threads = {}) const {
    using namespace detail;
    return QuantizedMatrix(
        make(nybble_matrix_free, nybble_checkpoint_layer, handle(), name.c_str(), address(to_c(threads))));
  }

  QuantizedMatrix expert(const std::string& name, int64_t index, const Threads& threads = {}) const {
    using namespace detail;
    return QuantizedMatrix(
        make(nybble_matrix_free, nybble_checkpoint_expert, handle(), name.c_str(), index, address(to_c(threads))));
  }

  // [experts, n]
  std::optional<std::vector<float>> bias(const std::string& name) const {
    const Entry entry = find(name);
    if (!entry.has_bias) return std::nullopt;
    std::vector<float> values(entry.experts() * entry.n());
    const nybble_view view = detail::to_c(View{values.data(), DType::f32, entry.experts(), entry.n()});
    detail::check(nybble_checkpoint_bias(handle(), name.c_str(), &view));
    return values;
  }

  std::optional<std::string> warning(const std::string& name) const {
    const char* text = detail::receive<const char*>(nullptr, nybble_checkpoint_warning, handle(), name.c_str());
    return text != nullptr ? std::optional(text) : std::nullopt;
  }

  void read_tensor(const std::string& name, const View& values, const Threads& threads = {}) const {
    using namespace detail;
    check(nybble_checkpoint_read_tensor(handle(), name.c_str(), address(to_c(values)), address(to_c(threads))));
  }

  // [k], for QuantizeOptions::importance.
  std::vector<float> importance(const std::string& name, const Threads& threads = {}) const {
    using namespace detail;
    const Entry entry = find(name);
    std::vector<float> values(entry.shape.size() == 2 ? entry.k() : 0);
    const View view{values.data(), DType::f32, 1, std::ssize(values)};
    check(nybble_checkpoint_importance(handle(), name.c_str(), address(to_c(view)), address(to_c(threads))));
    return values;
  }

  const nybble_checkpoint* handle() const { return handle_.get(); }

 private:
  static Entry from_c(const nybble_entry& entry) {
    return {static_cast<EntryKind>(entry.kind),
            entry.name,
            entry.format,
            entry.problem != nullptr ? entry.problem : "",
            {entry.shape, entry.shape + entry.rank},
            entry.group_size,
            entry.bytes,
            entry.has_bias,
            entry.data};
  }

  std::shared_ptr<const nybble_checkpoint> handle_;
};

}  // namespace nybble
