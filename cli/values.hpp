// The values of options, as they are typed. Each parser throws a UsageError that says what it accepts.
#pragma once

#include <nybble/device.hpp>

#include <string>
#include <string_view>

#include "bench/settings.hpp"

namespace nybble::cli {

Device parse_device(const std::string& text);
DType parse_dtype(std::string_view text);
Activations parse_activations(std::string_view text);
const Model* parse_model(std::string_view text);
const harness::NamedFormat* parse_format(std::string_view text);
Shape parse_shape(std::string_view text);
int64_t parse_expert(std::string_view text);
int64_t parse_quantize_group(std::string_view text);
int64_t parse_batch(std::string_view text);
int64_t parse_group(std::string_view text);
Launch parse_launch(std::string_view text);

}  // namespace nybble::cli
