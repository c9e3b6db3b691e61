// Files record how many groups a row has, and leave their size to be worked out.
#pragma once

#include "formats/writers/writer.hpp"

namespace nybble::impl::formats {

// The one of those sizes that cuts `size` into `count` pieces.
std::optional<int64_t> labelled_size(int64_t size, int64_t count, const std::set<int64_t>& sizes);

// The model's group size, if it cuts k inputs into that many groups. It may not: a layer can have its own.
std::optional<int64_t> labelled_group_size(int64_t k, int64_t groups, const Writer& writer);

// Where all groups are of one size.
int64_t even_group_size(int64_t k, int64_t groups);

// Where the last may be short. With a group index the size is only for show.
int64_t group_size_of(int64_t k, int64_t groups, bool has_index, const Writer& writer);

// Scales and zero points may serve a block of rows, or all of them.
int64_t rows_per_block(int64_t n, int64_t blocks, const Writer& writer);

}  // namespace nybble::impl::formats
