#include "quantize/model_types.hpp"

#include <algorithm>
#include <regex>
#include <utility>

namespace nybble::cli {
namespace {

constexpr ExpertNames projections{{"gate_proj", "up_proj", "down_proj"}};
constexpr ExpertNames numbered{{"w1", "w3", "w2"}};

// clang-format off
constexpr auto with_projections = std::to_array<std::string_view>({
    "afmoe", "axk1", "axk2", "bailing_hybrid", "beam", "cohere2_moe", "deepseek_ocr2", "deepseek_v2", "deepseek_v3",
    "deepseek_v32", "dots1", "ernie4_5_moe", "exaone_moe", "flex_olmo", "flint", "glm4_moe", "glm4_moe_lite", "glm4v_moe",
    "glm5_next_text", "glm_moe_dsa", "hunyuan_v1_moe", "hy_v3", "jamba", "kolibri1", "kolibri1_1", "laguna",
    "longcat_flash", "mellum", "mimo_v2_flash", "minicpm5_moe", "olmoe", "param2moe", "qwen2_moe", "qwen3_5_moe_text",
    "qwen3_moe", "qwen3_next", "qwen3_omni_moe_text", "qwen4_exp_text", "qwen4_moe_text", "sarvam_mla", "sarvam_moe",
    "solar_open"});
constexpr auto with_numbers = std::to_array<std::string_view>({
    "deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "minimax_m2", "mistral_large4_text", "mixtral", "phimoe"});
constexpr auto with_three_convolutions = std::to_array<std::string_view>({
    "bailing_hybrid", "glm5_next_text", "kimi_linear", "olmo_hybrid"});
constexpr auto hopeless = std::to_array<std::string_view>({
    "dinov2", "dinov2_with_registers", "ernie4_5_vl_moe", "gradium_phonon_tts", "inkling2_loop_text", "inkling2_text",
    "inkling_mm_model", "minimax_m3_vl", "molmo2_text", "molmo3_text", "nemo_speechlm", "ovis2_5", "qianfan_ocr",
    "sapiens2", "step3p7", "tipsv2_vision_model", "unlimited_ocr"});
// clang-format on

const std::vector<std::pair<std::string_view, RearrangedMatrix>>& rearranged_matrices() {
  static const std::vector<std::pair<std::string_view, RearrangedMatrix>> by_type{
      {"hrm_text", {".gate_up_proj", {".gate_proj", ".up_proj"}}},
      {"hrm_text",
       {".attn.gqkv_proj", {".self_attn.gate_proj", ".self_attn.q_proj", ".self_attn.k_proj", ".self_attn.v_proj"}}},
      {"gte", {".qkv_proj"}},
      {"gte", {".up_gate_proj"}},
      {"jina_embeddings_v3", {".Wqkv"}},
      {"kimi_k25", {".wqkv"}},
      {"mistral_large4", {".attention.wq"}},
      {"mistral_large4", {".attention.wk"}},
      {"nomic_bert", {".Wqkv"}},
      {"radio", {".attn.qkv"}},
      {"laguna", {".shared_experts.gate_proj"}},
      {"laguna", {".shared_experts.up_proj"}},
      {"laguna", {".shared_experts.down_proj"}},
      {"lara_mini", {".in_proj"}},
      {"param2moe", {".query_key_value"}},
      {"sarvam_moe", {".query_key_value"}}};
  return by_type;
}

}  // namespace

// Searched as text, since a parser refuses the NaN and Infinity that Python writes.
ModelTypes::ModelTypes(const std::string& config) {
  const std::regex setting(R"re("model_type"\s{0,64}:\s{0,64}"([\w-]{1,64})")re");
  for (std::sregex_iterator match(config.begin(), config.end(), setting), end; match != end; ++match) {
    types_.insert(match->str(1));
  }
}

std::optional<std::string_view> ModelTypes::first_of(std::span<const std::string_view> types) const {
  const auto found = std::ranges::find_if(types, [this](std::string_view type) { return types_.contains(type); });
  return found != types.end() ? std::optional(*found) : std::nullopt;
}

std::optional<ExpertNames> ModelTypes::expert_names() const {
  if (first_of(with_projections)) return projections;
  if (first_of(with_numbers)) return numbered;
  if (types_.contains("nemotron_h")) return ExpertNames{{"", "up_proj", "down_proj"}};
  if (types_.contains("llama4_text")) return ExpertNames{projections.gate_up_down, ExpertLoader::needs_layers};
  // Its published 4-bit checkpoints are laid out so, although transformers has no way back from that to its stacks.
  if (types_.contains("gemma4_text")) return ExpertNames{projections.gate_up_down, ExpertLoader::none};
  return std::nullopt;
}

const RearrangedMatrix* ModelTypes::rearranged_matrix(std::string_view stem) const {
  for (const auto& [type, rearranged] : rearranged_matrices()) {
    if (types_.contains(type) && stem.ends_with(rearranged.ending)) return &rearranged;
  }
  return nullptr;
}

bool ModelTypes::joins_convolutions() const { return first_of(with_three_convolutions).has_value(); }

std::optional<std::string_view> ModelTypes::hopeless_type() const { return first_of(hopeless); }

}  // namespace nybble::cli
