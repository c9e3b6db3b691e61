// Sorts a model's tensors into layers that can be read, dense tensors, and the rest.
#pragma once

#include <nybble/checkpoint.h>

#include <filesystem>
#include <span>

#include "formats/model.hpp"
#include "formats/packing.hpp"

namespace nybble::impl::formats {

// See nybble_entry.
struct Entry {
  nybble_entry_kind kind() const {
    return problem ? NYBBLE_ENTRY_UNSUPPORTED : layer.read ? NYBBLE_ENTRY_LAYER : NYBBLE_ENTRY_DENSE;
  }

  std::string name;
  Layer layer = {};
  uint64_t bytes = 0;
  const Tensor* bias = nullptr;
  const Tensor* dense =
      nullptr;  // what read_tensor reads; also of some layers, and of tensors that must not be overlooked
  std::optional<Error> problem = {};
};

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path);
  Checkpoint(const Checkpoint&) = delete;  // entries point into the model
  Checkpoint& operator=(const Checkpoint&) = delete;

  // By name, with numbers in order: "layers.2" comes before "layers.10".
  std::span<const Entry> entries() const { return entries_; }

  const Writer& writer() const { return writer_; }

  // About the whole checkpoint. As C strings, which live as long as it does.
  std::span<const char* const> warnings() const { return warning_texts_; }

  const Entry& find(std::string_view name) const;
  const Tensor* find_dense(std::string_view exact_name) const;  // null if there is none
  QuantizedMatrix read_layer(std::string_view name, std::optional<int64_t> expert, const Threads& threads) const;
  void read_bias(std::string_view name, const View& bias) const;
  void read_tensor(std::string_view name, const View& values, const Threads& threads) const;
  const char* warning(std::string_view name) const;

 private:
  const Entry& find_layer(std::string_view name) const;
  void gather_warnings();

  std::string path_;
  Model model_;
  Writer writer_;
  std::vector<Entry> entries_;
  std::map<std::string_view, const Entry*> by_name_;
  std::vector<std::string> warnings_;
  std::vector<const char*> warning_texts_;
};

}  // namespace nybble::impl::formats
