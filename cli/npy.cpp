// A file is "\x93NUMPY", a two-byte version, the header's length, the header and the values. The header is a Python
// literal, such as {'descr': '<f4', 'fortran_order': False, 'shape': (8, 4096), }.
#include "npy.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>

#include "error.hpp"
#include "output_file.hpp"

namespace nybble::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t max_header_bytes = 65535;
constexpr size_t max_rank = 64;
constexpr int64_t max_values = int64_t{1} << 40;

struct Header {
  DType dtype = DType::f32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

void skip_spaces(std::string_view& text) { text.remove_prefix(std::min(text.find_first_not_of(' '), text.size())); }

bool take(std::string_view& text, std::string_view token) {
  skip_spaces(text);
  if (!text.starts_with(token)) return false;
  text.remove_prefix(token.size());
  skip_spaces(text);
  return true;
}

// The rest of the header, from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const std::string quoted = fmt::format("'{}'", key);
  std::string_view rest = header.substr(std::min(header.find(quoted), header.size()));
  if (!take(rest, quoted) || !take(rest, ":")) fail("its header has no {}", quoted);
  return rest;
}

std::vector<int64_t> parse_shape(std::string_view text) {
  constexpr const char* malformed = "its shape is not a tuple of sizes";
  if (!take(text, "(")) fail("{}", malformed);
  std::vector<int64_t> shape;
  int64_t values = 1;  // but for empty dimensions, so that no product of sizes can overflow later
  while (!take(text, ")")) {
    int64_t size = max_values + 1;  // stays so if the number is too long to parse
    const char* end = std::from_chars(text.data(), text.data() + text.size(), size).ptr;
    if (end == text.data() || size < 0) fail("{}", malformed);
    if (size > max_values / values) fail("its shape has more than 2^40 values, which is the limit");
    if (shape.size() == max_rank) fail("its shape has more than {} dimensions, which is the limit", max_rank);
    values *= std::max<int64_t>(size, 1);
    shape.push_back(size);
    text.remove_prefix(end - text.data());
    if (!take(text, ",") && !text.starts_with(')')) fail("{}", malformed);
  }
  return shape;
}

Header parse_header(std::string text) {
  std::ranges::replace(text, '"', '\'');  // Python takes either
  Header header;

  std::string_view type = value_of(text, "descr");
  if (!take(type, "'")) fail("it holds records; save plain float16, float32 or float64");
  type = type.substr(0, type.find('\''));
  if (type == "<f2" || type == ">f2") {
    header.dtype = DType::f16;
  } else if (type == "<f8" || type == ">f8") {
    header.dtype = DType::f64;
  } else if (type != "<f4" && type != ">f4") {
    fail("its values have type '{}'; save them as float16, float32 or float64", type.substr(0, 16));
  }
  header.big_endian = type.starts_with('>');

  const std::string_view order = value_of(text, "fortran_order");
  header.fortran_order = order.starts_with("True");
  if (!header.fortran_order && !order.starts_with("False")) fail("its fortran_order is neither True nor False");

  header.shape = parse_shape(value_of(text, "shape"));
  return header;
}

void read_exactly(std::istream& file, void* to, size_t bytes) {
  if (!file.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes))) fail("the file is cut short");
}

Header read_header(std::istream& file) {
  std::string start(npy_magic.size() + 2, '\0');
  file.read(start.data(), std::ssize(start));
  if (start.starts_with("PK")) fail("it is a zip archive, such as an .npz; save one array with numpy.save");
  if (!start.starts_with(npy_magic)) fail("it is not an .npy file; save an array with numpy.save");
  const int version = static_cast<unsigned char>(start[npy_magic.size()]);
  if (version < 1 || version > 3) fail("its format has version {}; versions 1 to 3 are supported", version);

  uint32_t length = 0;
  read_exactly(file, &length, version == 1 ? 2 : 4);
  if (length > max_header_bytes) fail("its header has {} bytes; the limit is {}", length, max_header_bytes);
  std::string text(length, '\0');
  read_exactly(file, text.data(), length);
  return parse_header(std::move(text));
}

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// In Fortran order the first index runs fastest.
std::vector<std::byte> to_row_major(const NpyArray& array) {
  const size_t size = size_of(array.dtype);
  std::vector<std::byte> reordered(array.data.size());
  for (size_t from = 0; from < array.data.size() / size; ++from) {
    size_t to = 0;
    size_t indices = from;
    for (const int64_t dimension : array.shape) {
      to = to * dimension + indices % dimension;
      indices /= dimension;
    }
    std::memcpy(&reordered[to * size], &array.data[from * size], size);
  }
  return reordered;
}

NpyArray read_array(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t file_bytes = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) fail("it is not a regular file");
  if (error) fail("{}", error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("{}", std::generic_category().message(errno));

  const Header header = read_header(file);
  const size_t size = size_of(header.dtype);
  const size_t needed = product(header.shape) * size;
  const size_t present = file_bytes - file.tellg();
  if (present != needed) {
    fail("its shape ({}) needs {} bytes of values, but the file has {}", fmt::join(header.shape, ", "), needed,
         present);
  }

  NpyArray array{header.dtype, header.shape, std::vector<std::byte>(needed)};
  read_exactly(file, array.data.data(), needed);
  if (header.big_endian) {
    for (size_t at = 0; at < needed; at += size) std::ranges::reverse(std::span(array.data).subspan(at, size));
  }
  if (header.fortran_order) array.data = to_row_major(array);
  return array;
}

}  // namespace

View NpyArray::as_matrix() const {
  return {data.data(), dtype, product(std::span(shape).first(shape.size() - 1)), shape.back()};
}

NpyArray read_npy(const std::filesystem::path& path) {
  try {
    return read_array(path);
  } catch (const std::runtime_error& error) {
    fail("cannot read {}: {}", path.string(), error.what());
  }
}

void write_npy(const std::filesystem::path& path, std::span<const int64_t> shape, const View& values) {
  constexpr size_t alignment = 64;
  const std::string start = std::string(npy_magic) + '\1' + '\0';
  std::string header = fmt::format("{{'descr': '<f{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   size_of(values.dtype), fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  header.append(alignment - 1 - (start.size() + sizeof(uint16_t) + header.size()) % alignment, ' ');
  header.push_back('\n');
  const auto length = static_cast<uint16_t>(header.size());

  OutputFile file(path);
  file.write(start.data(), start.size());
  file.write(&length, sizeof length);
  file.write(header.data(), header.size());
  file.write(values.data, product(shape) * size_of(values.dtype));
  file.commit();
}

}  // namespace nybble::cli
