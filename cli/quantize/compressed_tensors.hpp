// Writing the "pack-quantized" format of compressed-tensors.
#pragma once

#include "quantize/safetensors_writer.hpp"
#include "quantize/selection.hpp"

namespace nybble::cli {

std::vector<SafetensorsWriter::Record> records_of(const Selection& selection);

// Once for each of the layer's experts, in their order.
void write_matrix(const SelectedLayer& layer, const QuantizedMatrix& matrix, SafetensorsWriter& file);

// The text of a config.json that keeps all that the model's own says, which may be nothing.
std::string config_text(std::string theirs, const Selection& selection);

}  // namespace nybble::cli
