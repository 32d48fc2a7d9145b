#pragma once

#include <string_view>
#include <vector>

#include "formats/json.hpp"

namespace sluice {

/// What an expert's three layers are called.
struct ExpertLeaves {
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

/// How transformers takes a quantised model's experts.
enum class ExpertLoading : uint8_t {
  AsStored,    ///< It has no rule, so a stack has to stay a stack.
  Merged,      ///< It stacks a layer for each expert into [E, N, K], or takes such a stack.
  Sequential,  ///< Llama 4: a layer for each expert, and nothing else, under compressed-tensors.
  Blocks,      ///< gpt-oss: a plain stack, or MXFP4 blocks.
};

/// What transformers 5.27 does to the weights of a model type as it loads them. A checkpoint does
/// not say, so these are facts by name. A type that is not known has the defaults.
struct ModelTraits {
  ExpertLoading expert_loading = ExpertLoading::AsStored;
  ExpertLeaves expert_leaves{};
  /// Its plain attention and MLP weights are GPT-2's, stored as [K, N].
  bool has_conv1d = false;
  /// It splits or permutes the layers of these names, and leaves their scales behind.
  std::vector<std::string_view> reshaped_leaves{};
  /// It joins or reshapes the weights whose names hold this, which fails beside 4-bit layers.
  std::string_view rearranged_weights{};
  /// It rearranges weights in a way that fails beside any quantised layer.
  bool loads_only_plain = false;
};

/// By the model_type of a config.json and of the configs within it.
ModelTraits model_traits(const Json& config);

}  // namespace sluice
