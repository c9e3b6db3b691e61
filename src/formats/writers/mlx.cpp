// Apple's MLX. Beside the model's settings, a module's name is a key for its own, or is true or false.
#include <algorithm>

#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

// No other writer packs into unsigned words.
bool has_mlx_layers(const Model& model) {
  return std::ranges::any_of(
      model.tensors, [](const auto& named) { return named.second.type == "U32" && named.first.ends_with(".weight"); });
}

bool has_mlx_signed(const Model& model) {
  return has_mlx_layers(model) || (method_of(model.config).empty() && model.metadata.contains({"format", "mlx"}));
}

void describe_mlx(Model& model, Writer& writer) {
  const MlxLabel usual{model.config.integer("bits"), model.config.integer("group_size")};
  writer.mlx.set_default(usual);
  for (const Config::Setting& entry : model.config.find_all("*")) {
    const Config own = Config::within(entry);
    if (!own.has("bits|group_size")) continue;
    writer.mlx.set(entry.name, {own.has("bits") ? own.integer("bits") : usual.bits, own.integer("group_size")});
  }
}

constexpr std::string_view mlx_modes = "affine|mxfp4|nvfp4|mxfp8";

}  // namespace

void forget_origin_of_mlx(Model& model) {
  if (!has_mlx_layers(model)) return;
  Config own = model.config;
  own.remove_sources([](const Config& source) {
    return is_one_of(method_of(source), "fp8|mxfp4|mxfp8|compressed-tensors|modelopt|awq|gptq|auto-round") ||
           source.has("producer|quant_algo");
  });
  if (own.has("bits")) model.config = std::move(own);
}

const KnownWriter mlx_writer{
    .name = "MLX",
    .methods = "mlx",
    .has_signed = has_mlx_signed,
    .describe = describe_mlx,
    .keys = {.used = {"bits|group_size", "*.bits|group_size"},
             .harmless = {"global_scale", "*.global_scale"},
             .refused = {{"mode", unknown_layout, mlx_modes}, {"*.mode", unknown_layout, mlx_modes}}}};

}  // namespace nybble::impl::formats
