#include "formats/quantization_plan.hpp"

#include <set>

#include "formats/layers.hpp"
#include "formats/matrix_parts.hpp"
#include "formats/model_traits.hpp"
#include "formats/unscaled_nvfp4.hpp"

namespace sluice {
namespace {

bool is_quantized_expert(const PlainLayer& layer) {
  return layer.is_quantized() && !layer.bank.empty();
}

/// Under the fp8 method transformers takes all blocks to be of one size.
bool has_edge_blocks(const PlainLayer& layer) {
  const auto is_ragged = [](int64_t size) { return size > kFp8Block && size % kFp8Block != 0; };
  return is_ragged(layer.n) || is_ragged(layer.k);
}

class QuantizationPlanner {
 public:
  QuantizationPlanner(const Conversion& conversion, const QuantizeCheckpointOptions& options)
      : conversion_(conversion),
        options_(options),
        traits_(model_traits(conversion.config())),
        stacks_(find_expert_stacks(plain_tensor_shapes(conversion.source()), conversion.config())),
        plan_{.format = options.format, .layers = choose_layers(conversion, stacks_, options)} {}

  QuantizationPlan run() && {
    keep_if("transformers would drop its scales", [&](const PlainLayer& layer) {
      // It takes the first "weight" in a tensor's name for the name's end.
      return layer.bank.empty() &&
             ((layer.name + ".").find("weight.") != std::string::npos ||
              std::ranges::count(traits_.reshaped_leaves, split_name(layer.name).second) > 0);
    });
    choose_scheme();
    choose_stacks_to_split();
    require_quantized_layer();
    if (plan_.transformers_obstacle.empty() &&
        !member(conversion_.config(), "model_type").is_string()) {
      plan_.transformers_obstacle = "no config names the model's type";
    }
    return std::move(plan_);
  }

 private:
  template <class Predicate>
  [[nodiscard]] bool any_quantized(const Predicate& holds) const {
    return std::ranges::any_of(plan_.layers, [&](const PlainLayer& layer) {
      return layer.is_quantized() && holds(layer);
    });
  }

  template <class Predicate>
  void keep_if(std::string_view reason, const Predicate& holds) {
    for (PlainLayer& layer : plan_.layers) {
      if (layer.is_quantized() && holds(layer)) layer.reason_to_keep = reason;
    }
  }

  void use_modelopt(std::string_view obstacle) {
    plan_.scheme = WrittenScheme::ModelOpt;
    plan_.transformers_obstacle = obstacle;
    plan_.restacking.joined.clear();
  }

  [[nodiscard]] bool is_four_bit() const { return code_dtype(plan_.format) == DType::E2M1; }

  [[nodiscard]] bool has_rearranged_weights() const {
    return !traits_.rearranged_weights.empty() &&
           std::ranges::any_of(conversion_.source().tensor_names(), [&](const std::string& name) {
             return name.find(traits_.rearranged_weights) != std::string::npos;
           });
  }

  void choose_scheme() {
    const ExpertLoading loading = traits_.expert_loading;
    const bool splits =
        any_quantized([](const PlainLayer& layer) { return layer.stack != nullptr; });
    if (any_quantized([&](const auto& layer) { return conversion_.is_transposed(layer.name); })) {
      use_modelopt("it has no quantised Conv1D");
    } else if (traits_.loads_only_plain || (is_four_bit() && has_rearranged_weights())) {
      use_modelopt(
          concat("it rearranges this model's weights on loading, which fails in ", plan_.format));
    } else if (loading == ExpertLoading::Blocks && splits && plan_.format == WeightFormat::MXFP4) {
      plan_.scheme = WrittenScheme::GptOssBlocks;
      keep_if("gpt-oss's MXFP4 holds only experts", [](const auto& layer) { return !layer.stack; });
    } else if (loading == ExpertLoading::Blocks && any_quantized(is_quantized_expert)) {
      use_modelopt("it takes gpt-oss's experts only in mxfp4, or plain (--ignore '*experts*')");
    } else if (loading == ExpertLoading::AsStored && splits) {
      use_modelopt("it takes this model's experts only plain (--ignore '*experts*')");
    } else if (loading != ExpertLoading::Sequential) {
      suit_merged_experts();
    }
  }

  /// transformers has a path of its own for layers that it merges into a stack, with its own gaps.
  /// An unknown model may be such a one.
  void suit_merged_experts() {
    if (is_four_bit() && !join_kept_experts()) {
      use_modelopt("it drops this model's plain experts beside 4-bit layers");
    } else if (any_quantized(is_quantized_expert)) {
      if (plan_.format == WeightFormat::NVFP4) drop_global_scales();
      if (plan_.format == WeightFormat::MXFP8) plan_.scheme = WrittenScheme::FineGrainedFp8;
      if (scaling(plan_.format) == Scaling::Block) use_whole_blocks();
    }
  }

  void drop_global_scales() {
    plan_.has_unscaled_experts = !any_quantized([&](const PlainLayer& layer) {
      if (layer.bank.empty()) return false;
      if (options_.progress) options_.progress(0, 1);  // So that the caller can abandon this.
      UnscaledNvfp4Fit fit;
      for_each_plain_band(conversion_, layer, [&](const MatrixView& band) {
        naming_tensor(conversion_, layer, [&] { fit.add(band); });
      });
      return !fit.fits();
    });
    if (!plan_.has_unscaled_experts) {
      use_modelopt("it drops the global scales that these experts need in nvfp4 (mxfp4 has none)");
    }
  }

  void use_whole_blocks() {
    if (any_quantized(
            [](const auto& layer) { return !layer.bank.empty() && has_edge_blocks(layer); })) {
      // Under compressed-tensors it raises on them.
      plan_.transformers_obstacle = "it takes no experts with partial blocks (fp8 has none)";
    } else {
      plan_.scheme = WrittenScheme::FineGrainedFp8;
      keep_if("transformers would misread its partial blocks", has_edge_blocks);
    }
  }

  /// The 4-bit path drops plain experts, but a ready stack goes round it. False if one is left.
  bool join_kept_experts() {
    std::set<std::string> banks;
    for (const PlainLayer& layer : plan_.layers) {
      if (!layer.is_quantized() && !layer.bank.empty() && !layer.stack) banks.insert(layer.bank);
    }
    // A model's own code, which a user may or may not trust, has no place for a stack.
    if (conversion_.config().contains("auto_map")) return banks.empty();
    for (ExpertStack& stack : stacks_in_transformers(conversion_.source(), conversion_.config())) {
      if (stack.is_bias || !banks.contains(stack.banks[0])) continue;
      for (const std::string& bank : stack.banks) banks.erase(bank);
      plan_.restacking.joined.push_back(std::move(stack));
    }
    return banks.empty();
  }

  void choose_stacks_to_split() {
    if (plan_.scheme == WrittenScheme::GptOssBlocks) return;
    std::set<std::string> quantized;
    for (const PlainLayer& layer : plan_.layers) {
      if (layer.stack && layer.is_quantized()) quantized.insert(layer.bank);
    }
    const ExpertLoading loading = traits_.expert_loading;
    // Alone, a plain stack does not tell its axes. Only where transformers merges are they known.
    const bool splits_all = loading == ExpertLoading::Sequential ||
                            (loading != ExpertLoading::Merged && !quantized.empty());
    std::ranges::copy_if(
        stacks_, std::back_inserter(plan_.restacking.split),
        [&](const ExpertStack& stack) { return splits_all || quantized.contains(stack.banks[0]); });
  }

  void require_quantized_layer() const {
    const std::vector<PlainLayer>& layers = plan_.layers;
    require(std::ranges::any_of(layers, &PlainLayer::is_quantized), conversion_.input_name(),
            ": no layer to quantise: ",
            layers.empty() ? "expected bf16, f16 or f32 matrices named LAYER.weight"
                           : concat("every matrix is kept, such as '", layers.back().name, "' (",
                                    layers.back().reason_to_keep, ")"));
  }

  const Conversion& conversion_;
  const QuantizeCheckpointOptions& options_;
  ModelTraits traits_;
  std::vector<ExpertStack> stacks_;
  QuantizationPlan plan_;
};

}  // namespace

QuantizationPlan plan_quantization(const Conversion& conversion,
                                   const QuantizeCheckpointOptions& options) {
  return QuantizationPlanner(conversion, options).run();
}

}  // namespace sluice
