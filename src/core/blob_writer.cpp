#include "core/blob_writer.hpp"

#include <algorithm>
#include <utility>

namespace nybble::impl {

std::byte* BlobWriter::next(size_t bytes) {
  if (!upload_) return host_blob_ + std::exchange(end_, end_ + bytes);
  if (end_ - uploaded_ + bytes > buffer_.size()) flush();
  constexpr size_t least_buffer_bytes = 64 << 10;  // so that a small matrix is one upload
  if (bytes > buffer_.size()) buffer_ = HostBytes(std::max(bytes, least_buffer_bytes));
  return reinterpret_cast<std::byte*>(buffer_.data()) + (std::exchange(end_, end_ + bytes) - uploaded_);
}

void BlobWriter::append(std::span<const std::byte> bytes) { std::ranges::copy(bytes, next(bytes.size())); }

void BlobWriter::flush() {
  if (upload_ && end_ > uploaded_) upload_(uploaded_, {buffer_.data(), end_ - uploaded_});
  uploaded_ = end_;
}

}  // namespace nybble::impl
