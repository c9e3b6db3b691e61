#include "values.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nybble/matrix.hpp>

#include <charconv>
#include <optional>

#include "error.hpp"
#include "harness/host_array.hpp"

namespace nybble::cli {
namespace {

// A decimal number from `least` to 2^30, with or without spaces around it.
std::optional<int64_t> parse_size(std::string_view text, int64_t least = 1) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  const char* end = text.data() + text.size();
  int64_t size = -1;
  if (std::from_chars(text.data(), end, size).ptr != end || size < least || size > int64_t{1} << 30) {
    return std::nullopt;
  }
  return size;
}

template <class Choices, class NameOf>
const typename Choices::value_type& choose(const char* option, std::string_view text, const Choices& choices,
                                           NameOf name_of) {
  std::vector<std::string_view> names;
  for (const auto& choice : choices) {
    if (names.emplace_back(name_of(choice)) == text) return choice;
  }
  fail<UsageError>("{} is '{}'; it must be one of {}", option, text, fmt::join(names, ", "));
}

}  // namespace

Device parse_device(const std::string& text) {
  try {
    return Device(text);
  } catch (const Error& error) {
    if (error.status() != NYBBLE_INVALID_ARGUMENT) throw;  // well spelled, but not there
    fail<UsageError>("--device: {}", error.what());
  }
}

DType parse_dtype(std::string_view text) {
  constexpr std::array dtypes{DType::f32, DType::f16, DType::bf16};
  return choose("--dtype", text, dtypes, [](DType dtype) { return harness::name_of(dtype); });
}

Activations parse_activations(std::string_view text) {
  constexpr std::array choices{Activations::int16, Activations::int8, Activations::f32, Activations::fp8};
  return choose("--activations", text, choices, [](Activations choice) { return name_of(choice); });
}

const Model* parse_model(std::string_view text) {
  return &choose("--model", text, harness::models, [](const Model& model) { return model.name; });
}

const harness::NamedFormat* parse_format(std::string_view text) {
  return &choose("--format", text, harness::named_formats,
                 [](const harness::NamedFormat& named) { return named.name; });
}

Shape parse_shape(std::string_view text) {
  constexpr int64_t max_weights = int64_t{1} << 33;
  const size_t cross = text.find_first_of("xX");
  const std::optional<int64_t> n = parse_size(text.substr(0, cross));
  const std::optional<int64_t> k = cross != std::string_view::npos ? parse_size(text.substr(cross + 1)) : std::nullopt;
  if (!n || !k) fail<UsageError>("--shape is '{}'; it must be NxK, each from 1 to 2^30, such as 14336x4096", text);
  if (*n * *k > max_weights) fail<UsageError>("--shape {} is too large; the limit is 2^33 weights", text);
  return {*n, *k};
}

int64_t parse_expert(std::string_view text) {
  const std::optional<int64_t> expert = parse_size(text, 0);
  if (!expert) fail<UsageError>("--expert is '{}'; it must be a number from 0 up", text);
  return *expert;
}

int64_t parse_quantize_group(std::string_view text) {
  const int64_t size = parse_size(text).value_or(0);
  if (size != 32 && size != 64 && size != 128) fail<UsageError>("--group-size is '{}'; it must be 32, 64 or 128", text);
  return size;
}

int64_t parse_batch(std::string_view text) {
  const std::optional<int64_t> batch = parse_size(text);
  if (!batch) fail<UsageError>("--batch has '{}'; it must list numbers of rows from 1 to 2^30, such as 1,8,64", text);
  return *batch;
}

int64_t parse_group(std::string_view text) {
  if (text == "row") return whole_row;
  const std::optional<int64_t> size = parse_size(text);
  if (!size || *size % 16 != 0) fail<UsageError>("--group-size is '{}'; it must be a multiple of 16, or row", text);
  return *size;
}

Launch parse_launch(std::string_view text) {
  return choose("--launch", text, harness::launches, [](Launch launch) { return name_of(launch); });
}

}  // namespace nybble::cli
