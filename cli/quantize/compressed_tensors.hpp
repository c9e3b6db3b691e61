// Writing the "pack-quantized" format of compressed-tensors.
#pragma once

#include <filesystem>

#include "quantize/safetensors_writer.hpp"
#include "quantize/selection.hpp"

namespace nybble::cli {

std::vector<SafetensorsWriter::Record> records_of(const Selection& selection, bool zero_points);

void write_layer(const std::string& stem, const QuantizedMatrix& matrix, SafetensorsWriter& file);

// The text of a config.json that keeps all that the model's own says, if it has one.
std::string config_text(const std::filesystem::path& original, const Selection& selection, bool zero_points);

}  // namespace nybble::cli
