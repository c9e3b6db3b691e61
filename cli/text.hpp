// Output for people.
#pragma once

#include <nybble/device.hpp>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::cli {

// Escapes whatever a terminal could take for a command, and bytes that are not UTF-8.
std::string printable(std::string_view text);

// One printable line on standard error.
void print_error(std::string_view message);
void print_warning(std::string_view message);

std::string describe(const Device& device);                     // "cpu (AMD EPYC, avx2, 2 threads)"
std::string format_bytes(uint64_t bytes);                       // "30.3 MB"
std::string format_shape(std::span<const int64_t> shape);       // "4096x14336"
std::string format_count(size_t count, std::string_view noun);  // "1 layer", "2 layers"

// Columns as wide as their contents, which it makes printable.
class Table {
 public:
  enum class Align { left, right };
  struct Column {
    std::string heading;
    Align align = Align::left;
  };

  explicit Table(std::vector<Column> columns);
  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace nybble::cli
