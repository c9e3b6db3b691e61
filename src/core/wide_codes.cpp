#include "core/wide_codes.hpp"

#include <cstring>

#include "core/arithmetic.hpp"

namespace nybble::impl {
namespace {

// Eight codes go at a time, in three steps: each halves, or doubles, the number of them that lie together in a field.
// This has the first `codes` of each field, in fields with room for twice as many bytes.
template <int Bits>
constexpr uint64_t first_codes(int codes) {
  const uint64_t fields = codes == 4 ? 1 : codes == 2 ? 0x0000000100000001 : 0x0001000100010001;
  return ((uint64_t{1} << codes * Bits) - 1) * fields;
}

template <int Bits>
void unpack_eight(const uint8_t* stream, uint8_t* codes) {
  uint32_t low = 0;
  uint32_t high = 0;  // read apart, since a load that spans two stores would stall
  std::memcpy(&low, stream, sizeof low);
  std::memcpy(&high, stream + sizeof low, Bits - sizeof low);
  uint64_t word = uint64_t{high} << 32 | low;
  for (const int half : {4, 2, 1}) {
    word = (word & first_codes<Bits>(half)) | (word >> half * Bits & first_codes<Bits>(half)) << half * 8;
  }
  std::memcpy(codes, &word, sizeof word);
}

template <int Bits>
void pack_eight(const uint8_t* codes, uint8_t* stream) {
  uint64_t word = 0;
  std::memcpy(&word, codes, sizeof word);
  for (const int half : {1, 2, 4}) {
    word = (word & first_codes<Bits>(half)) | (word >> half * 8 & first_codes<Bits>(half)) << half * Bits;
  }
  std::memcpy(stream, &word, Bits);
}

}  // namespace

void unpack_codes(const uint8_t* stream, int bits, std::span<uint8_t> codes) {
  if (bits == 8) return static_cast<void>(std::copy_n(stream, codes.size(), codes.data()));
  const int64_t eights = bits == 4 ? 0 : std::ssize(codes) / 8;
  with_wide_bits(bits, [&](auto width) {
    for (int64_t i = 0; i < eights; ++i) unpack_eight<width>(stream + i * width, &codes[8 * i]);
  });
  for (int64_t i = 8 * eights; i < std::ssize(codes); ++i) codes[i] = get_code(stream, i, bits);
}

void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* stream) {
  if (bits == 8) return static_cast<void>(std::ranges::copy(codes, stream));
  const int64_t eights = bits == 4 ? 0 : std::ssize(codes) / 8;
  with_wide_bits(bits, [&](auto width) {
    for (int64_t i = 0; i < eights; ++i) pack_eight<width>(&codes[8 * i], stream + i * width);
  });
  for (int64_t i = 8 * eights; i < std::ssize(codes); ++i) set_code(stream, i, bits, codes[i]);
}

}  // namespace nybble::impl
