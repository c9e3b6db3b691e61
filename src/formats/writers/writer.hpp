// Writers use the same tensors to mean different things. This is what a checkpoint's writer means by them, in the terms
// that the packings ask in. What no writer sets keeps the meaning that a bare file has.
#pragma once

#include <map>
#include <set>

#include "formats/model.hpp"
#include "formats/transpose.hpp"
#include "formats/writers/per_module.hpp"

namespace nybble::impl::formats {

struct GroupSizes {
  std::optional<int64_t> of_model;
  std::set<int64_t> of_modules;
  std::set<int64_t> of_blocks;  // the sides of tiles that share a scale
};

struct GptqLabel {
  enum class Version { unknown, v1, v2 } version = Version::unknown;
  std::string other_layout;  // such as "marlin"
  bool symmetric = true;     // may be, as settings for single modules can differ from the model's
  bool always_symmetric = false;
  bool borrows = false;  // the writer subtracted version 1's ones from whole words
  bool needs_index = false;
};

struct AwqLabel {
  std::string other_layout;
  std::optional<NibbleOrder> order;  // only Quark has a choice, and says which it made
  bool symmetric = false;
  bool may_be_signed = false;  // even if it is not symmetric, and without a word in the config
};

struct MlxLabel {
  std::optional<int64_t> bits;
  std::optional<int64_t> group_size;
  bool operator==(const MlxLabel&) const = default;
};

// What a file says of one layer, where it describes each.
struct LayerRecord {
  std::string format;
  Shape shape = {};  // before any padding; empty if it is not given
  Shape block = {};  // of the weights that share a scale
  bool tiled_scales = false;
};

// What codes stand for. A writer gives any other meaning a name of its own, by which the layer is refused.
namespace meaning {
inline constexpr const char* uint4 = "uint4";
inline constexpr const char* int4 = "int4";
inline constexpr const char* e2m1 = "E2M1";
inline constexpr const char* mxint4 = "MXINT4";
inline constexpr const char* e5m3_scales = "FP4 with E5M3 scales";
}  // namespace meaning

struct Writer {
  std::string name;              // empty if the files name none
  std::optional<Error> problem;  // why no quantized layer can be read
  std::optional<std::string> warning;

  PerModule<std::string> codes_in_words{meaning::uint4};  // the tensors of GPTQ and AWQ
  PerModule<std::string> codes_in_bytes{meaning::e2m1};   // those of MXFP4 and NVFP4
  std::set<int64_t> code_bits;                            // those that compressed-tensors' config gives any layer
  GroupSizes group_sizes;
  GptqLabel gptq;
  AwqLabel awq;
  PerModule<MlxLabel> mlx;
  bool always_has_zeros = false;       // of compressed-tensors' integer layers
  bool may_tile_scales = false;        // of NVFP4 layers, and without a word in the config
  bool may_scale_activations = false;  // a lone `scales` divides an activation's output
  std::optional<std::map<std::string, LayerRecord>> comfy;
  std::map<std::string, LayerRecord> torchao;
};

// Adds what headers say to the model's config, and takes out what no longer describes the tensors.
Writer identify_writer(Model& model);

}  // namespace nybble::impl::formats
