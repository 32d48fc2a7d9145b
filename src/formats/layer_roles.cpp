#include <algorithm>
#include <initializer_list>

#include "formats/layers.hpp"
#include "sluice/formats/convert.hpp"

namespace sluice {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

/// The first of `words` that is a whole component of the layer's name, or nothing.
std::string_view find_component(std::string_view layer, Words words) {
  for (; !layer.empty(); layer = split_name(layer).first) {
    const auto* found = std::ranges::find(words, split_name(layer).second);
    if (found != words.end()) return *found;
  }
  return {};
}

}  // namespace

std::string_view find_tower(std::string_view layer) {
  return find_component(layer, {"visual", "vision_tower", "vision_model", "vision_encoder",
                                "audio_tower", "multi_modal_projector"});
}

std::string_view protected_role(std::string_view layer) {
  const auto [parent, leaf] = split_name(layer);
  const auto leaf_has = [leaf = leaf](std::string_view text) {
    return leaf.find(text) != std::string_view::npos;
  };
  if (!find_tower(layer).empty()) return "vision or audio tower";
  if (!find_component(layer, {"lm_head", "embed_out", "output_layer", "classifier"}).empty() ||
      (parent.empty() && is_among(leaf, {"output", "head", "score"}))) {
    return "output head";
  }
  if (leaf_has("emb") || parent.ends_with("ngram_embedding") ||
      is_among(leaf, {"wte", "wpe", "vte", "shared", "relative_attention_bias"})) {
    return "embedding";
  }
  if (is_among(leaf, {"gate", "shared_expert_gate"}) || layer.ends_with(".gate.wg") ||
      !find_component(layer, {"router"}).empty()) {
    return "router";
  }
  return leaf_has("norm") ? "norm" : "";
}

std::string fusion_group(std::string_view layer) {
  const auto [parent, leaf] = split_name(layer);
  for (const Words group : std::initializer_list<Words>{{"q_proj", "k_proj", "v_proj"},
                                                        {"wq", "wk", "wv"},
                                                        {"query", "key", "value"},
                                                        {"q_a_proj", "kv_a_proj_with_mqa"},
                                                        {"in_proj_qkv", "in_proj_z"},
                                                        {"in_proj_b", "in_proj_a"},
                                                        {"gate_proj", "up_proj"},
                                                        {"w1", "w3"}}) {
    if (is_among(leaf, group)) return join_name(parent, *group.begin());
  }
  return std::string(layer);
}

bool has_conv1d_name(std::string_view layer) {
  return is_among(split_name(layer).second, {"c_attn", "q_attn", "c_proj", "c_fc"});
}

}  // namespace sluice
