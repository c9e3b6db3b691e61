// Fills a blob from its start to its end.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "core/host_memory.hpp"

namespace nybble::impl {

// A blob that the host cannot address goes through one buffer. Written in small pieces, that stays in the cache, where
// fresh pages for a whole layer would have to be cleared first.
class BlobWriter {
 public:
  using Upload = std::function<void(size_t offset, std::span<const uint8_t> bytes)>;

  explicit BlobWriter(std::byte* host_blob) : host_blob_(host_blob) {}
  explicit BlobWriter(Upload upload) : upload_(std::move(upload)) {}

  // Room for the next bytes, all of which must be written before the next call.
  std::byte* next(size_t bytes);
  void append(std::span<const std::byte> bytes);
  void flush();

 private:
  std::byte* host_blob_ = nullptr;
  Upload upload_;
  HostBytes buffer_;
  size_t uploaded_ = 0;
  size_t end_ = 0;
};

}  // namespace nybble::impl
