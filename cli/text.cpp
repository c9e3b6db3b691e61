#include "text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

namespace nybble::cli {

std::string printable(std::string_view text) {
  const std::string literal = fmt::format("{:?}", text);
  // That is a string literal. Without its outer quotes, the inner ones need no backslash.
  std::string result;
  for (const char c : std::string_view(literal).substr(1, literal.size() - 2)) {
    if (c == '"') result.pop_back();
    result.push_back(c);
  }
  return result;
}

void print_error(std::string_view message) { fmt::print(stderr, "nybble: {}\n", printable(message)); }
void print_warning(std::string_view message) { fmt::print(stderr, "nybble: warning: {}\n", printable(message)); }

std::string describe(const Device& device) {
  const DeviceInfo info = device.info();
  return fmt::format("{} ({})", info.name, printable(info.description));
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array units{"kB", "MB", "GB", "TB"};
  double amount = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; amount >= 999.5 && unit + 1 < units.size(); ++unit) amount /= 1000;
  return fmt::format("{:.3g} {}", amount, units[unit]);
}

std::string format_shape(std::span<const int64_t> shape) {
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x"));
}

std::string format_count(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_[0].push_back(column.heading);
}

void Table::add(std::vector<std::string> cells) {
  std::ranges::transform(cells, cells.begin(), printable);
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  // One very long name should not push every other row off the screen.
  constexpr size_t max_width = 80;
  std::vector<size_t> widths(columns_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::clamp(row[i].size(), widths[i], max_width);
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += columns_[i].align == Align::left ? fmt::format("{:<{}}  ", row[i], widths[i])
                                               : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    fmt::print("{}\n", line);
  }
}

}  // namespace nybble::cli
