// Each writer that nybble knows has a definition in this folder, and a place in writer.cpp.
#pragma once

#include "formats/writers/keys.hpp"
#include "formats/writers/writer.hpp"

namespace nybble::impl::formats {

struct KnownWriter {
  const char* name;
  std::string_view methods = {};                // its values of quant_method
  bool (*has_signed)(const Model&) = nullptr;   // any other mark of it
  void (*describe)(Model&, Writer&) = nullptr;  // reads the keys that are used
  KeyTable keys = {};
};

extern const KnownWriter auto_round_writer;
extern const KnownWriter awq_writer;
extern const KnownWriter bitsandbytes_writer;
extern const KnownWriter comfy_writer;
extern const KnownWriter compressed_tensors_writer;
extern const KnownWriter fp8_writer;
extern const KnownWriter gguf_writer;
extern const KnownWriter gpt_oss_writer;
extern const KnownWriter gptq_writer;
extern const KnownWriter gptqmodel_writer;
extern const KnownWriter mlx_writer;
extern const KnownWriter modelopt_writer;
extern const KnownWriter quark_writer;
extern const KnownWriter torchao_writer;

// Empty if the config names none.
inline std::string method_of(const Config& config) { return config.text("quant_method|method").value_or(""); }

// The keys that GPTQ, AWQ and AutoRound have in common.
void describe_integer_groups(const Config& config, Writer& writer);

// MLX's converter keeps the config of the model that it started from beside its own.
void forget_origin_of_mlx(Model& model);

}  // namespace nybble::impl::formats
