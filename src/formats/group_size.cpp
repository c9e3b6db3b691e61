#include "formats/group_size.hpp"

#include <bit>

#include "core/error.hpp"
#include "core/format.hpp"

namespace nybble::impl::formats {
namespace {

bool cuts_into(int64_t count, int64_t size, int64_t piece) {
  return piece > 0 && piece < size && ceil_div(size, piece) == count;
}

}  // namespace

std::optional<int64_t> labelled_size(int64_t size, int64_t count, const std::set<int64_t>& sizes) {
  std::optional<int64_t> found;
  for (const int64_t piece : sizes) {
    if (!cuts_into(count, size, piece)) continue;
    if (found) return std::nullopt;
    found = piece;
  }
  return found;
}

std::optional<int64_t> labelled_group_size(int64_t k, int64_t groups, const Writer& writer) {
  const GroupSizes& sizes = writer.group_sizes;
  if (sizes.of_model && cuts_into(groups, k, *sizes.of_model)) return sizes.of_model;
  if (const auto size = labelled_size(k, groups, sizes.of_modules)) return size;
  return labelled_size(k, groups, sizes.of_blocks);
}

int64_t rows_per_block(int64_t n, int64_t blocks, const Writer& writer) {
  if (blocks == n || blocks == 1) return n / blocks;
  if (const auto rows = labelled_size(n, blocks, writer.group_sizes.of_blocks)) return *rows;
  fail(NYBBLE_BAD_FILE,
       "its {} outputs have {} rows of scales; it needs a config whose block_structure or weight_block_size fits", n,
       blocks);
}

int64_t even_group_size(int64_t k, int64_t groups) {
  if (groups == 0 || k % groups != 0) fail(NYBBLE_BAD_FILE, "its {} inputs do not make {} equal groups", k, groups);
  return k / groups;
}

// Shapes alone can leave two readings: 192 inputs make two groups of 96 or of 128.
int64_t group_size_of(int64_t k, int64_t groups, bool has_index, const Writer& writer) {
  if (groups < 1 || groups > k) fail(NYBBLE_BAD_FILE, "it has {} groups for {} inputs", groups, k);
  if (groups == 1) return k;
  if (const auto labelled = labelled_group_size(k, groups, writer)) return *labelled;
  const int64_t even = ceil_div(k, groups);
  const auto power_of_two = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
  const bool even_fits = k % groups == 0 && even % group_granule == 0;
  const bool power_fits = ceil_div(k, power_of_two) == groups;
  if (even == power_of_two || (power_fits && (has_index || !even_fits))) return power_of_two;
  if (even_fits && !power_fits) return even;
  if (has_index) return round_up(even, group_granule);
  fail(NYBBLE_BAD_FILE, "its shapes leave open how {} inputs make {} groups; it needs a config with its group_size", k,
       groups);
}

}  // namespace nybble::impl::formats
