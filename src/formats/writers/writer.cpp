#include "formats/writers/writer.hpp"

#include <algorithm>
#include <array>

#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

// Several may have had a hand in a checkpoint, as when AutoRound writes GPTQ's config with keys of its own. Each then
// adds its keys and its meanings, and the first gives its name.
constexpr std::array known_writers{
    &gguf_writer,     &comfy_writer,        &torchao_writer, &mlx_writer,  &auto_round_writer,
    &quark_writer,    &gptqmodel_writer,    &awq_writer,     &gptq_writer, &compressed_tensors_writer,
    &modelopt_writer, &bitsandbytes_writer, &gpt_oss_writer, &fp8_writer};

void add_settings_in_headers(Model& model) {
  if (model.is_gguf) return;
  for (const std::string_view text : model.metadata_under("quantization_config")) {
    model.config.add(parse_json_object(text, "the header's quantization_config"));
  }
  if (model.metadata_under("quant_method").empty()) return;
  for (const char* key : {"quant_method", "checkpoint_format"}) {
    for (const std::string_view text : model.metadata_under(key)) model.config.add({{key, std::string(text)}});
  }
}

std::vector<const KnownWriter*> writers_of(const Model& model, Writer& writer) {
  const std::string method = method_of(model.config);
  const auto has_method = [&](const KnownWriter* known) { return is_one_of(method, known->methods); };
  if (!method.empty() && std::ranges::none_of(known_writers, has_method)) {
    writer.name = method;
    fail(NYBBLE_UNSUPPORTED, "the config's quant_method is '{}', a writer whose tensors nybble does not know", method);
  }
  std::vector<const KnownWriter*> found;
  std::ranges::copy_if(known_writers, std::back_inserter(found), [&](const KnownWriter* known) {
    return has_method(known) || (known->has_signed != nullptr && known->has_signed(model));
  });
  if (!found.empty()) writer.name = found[0]->name;

  // The first configs of GPTQ and AWQ named no method.
  if (method.empty() && (found.empty() || model.has_part("qweight"))) {
    found.insert(found.end(), {&gptq_writer, &awq_writer});
  }
  return found;
}

}  // namespace

Writer identify_writer(Model& model) {
  Writer writer;
  writer.may_scale_activations = model.has_part("qweight");
  try {
    add_settings_in_headers(model);
    forget_origin_of_mlx(model);
    std::vector<const KeyTable*> tables;
    for (const KnownWriter* known : writers_of(model, writer)) {
      if (known->describe != nullptr) known->describe(model, writer);
      tables.push_back(&known->keys);
    }
    writer.warning = warn_of_unknown_keys(model, tables);
    for (const KeyTable* table : tables) require_no_refusal(model.config, *table);
  } catch (const Error& error) {
    writer.problem = error;
  }
  return writer;
}

}  // namespace nybble::impl::formats
