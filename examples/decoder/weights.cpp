#include "weights.hpp"

#include <algorithm>
#include <sstream>

namespace decoder {
namespace {

using sluice::DType;
using sluice::Gating;
using sluice::MatrixView;
using sluice::TensorView;
using Matrices = std::vector<MatrixView>;

/// Reads the tensors by the names that transformers gives them.
class Loader {
 public:
  Loader(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint, const Config& config)
      : stream_(stream),
        checkpoint_(checkpoint),
        config_(config),
        dtype_(checkpoint.tensor("model.norm.weight").dtype == DType::F16 ? DType::F16
                                                                          : DType::BF16) {}

  [[nodiscard]] Weights weights() const {
    std::vector<Layer> layers;
    layers.reserve(config_.windows.size());
    for (size_t index = 0; index < config_.windows.size(); ++index) {
      layers.push_back(layer("model.layers." + std::to_string(index) + "."));
    }
    const std::string embedding = "model.embed_tokens";
    const bool has_head = std::ranges::binary_search(checkpoint_.matrix_names(), "lm_head");
    return {.dtype = dtype_,
            .embedding = sluice::upload(stream_, checkpoint_.matrix(embedding)),
            .layers = std::move(layers),
            .final_norm = tensor({"model.norm.weight"}),
            .head = linear({has_head || !config_.ties_head ? "lm_head" : embedding})};
  }

 private:
  [[nodiscard]] Layer layer(const std::string& prefix) const {
    const std::string attention = prefix + "self_attn.";
    require_rows(attention + "q_proj", config_.query_heads);
    require_rows(attention + "k_proj", config_.kv_heads);
    return {.attention_norm = tensor({prefix + "input_layernorm.weight"}),
            .qkv = linear({attention + "q_proj", attention + "k_proj", attention + "v_proj"}),
            .query_norm = tensor_if_any({attention + "q_norm.weight"}),
            .key_norm = tensor_if_any({attention + "k_norm.weight"}),
            .sinks = tensor_if_any({attention + "sinks"}),
            .attention_output = linear({attention + "o_proj"}),
            .feed_forward_norm = tensor({prefix + "post_attention_layernorm.weight"}),
            .feed_forward = feed_forward(prefix + "mlp.")};
  }

  [[nodiscard]] std::variant<Mlp, Experts> feed_forward(const std::string& mlp) const {
    const std::string experts = mlp + "experts.";
    const std::vector<std::string> banks = checkpoint_.bank_names();
    if (!std::ranges::binary_search(banks, experts + "down_proj")) {
      return Mlp{linear({mlp + "gate_proj", mlp + "up_proj"}, Gating::Halves),
                 linear({mlp + "down_proj"})};
    }
    const bool is_stacked = std::ranges::binary_search(banks, experts + "gate_up_proj");
    return Experts{
        .router = linear({mlp + (checkpoint_.has_tensor(mlp + "router.bias") ? "router" : "gate")}),
        .gate_up = is_stacked ? bank({experts + "gate_up_proj"}, config_.stacked_gating)
                              : bank({experts + "gate_proj", experts + "up_proj"}, Gating::Halves),
        .down = bank({experts + "down_proj"}, Gating::None),
        .gate_up_bias = tensor_if_any({experts + "gate_up_proj_bias"}),
        .down_bias = tensor_if_any({experts + "down_proj_bias"})};
  }

  /// Layers with one input are joined, to be one product.
  [[nodiscard]] Linear linear(const std::vector<std::string>& layers,
                              Gating gating = Gating::None) const {
    std::vector<Matrices> parts(1);
    std::vector<std::string> biases;
    for (const std::string& layer : layers) {
      parts[0].push_back(checkpoint_.matrix(layer));
      biases.push_back(layer + ".bias");
    }
    unify(parts);
    return {sluice::pack(stream_, parts[0], {dtype_, gating}), tensor_if_any(biases)};
  }

  [[nodiscard]] sluice::PackedBank bank(const std::vector<std::string>& banks,
                                        Gating gating) const {
    std::vector<Matrices> parts;
    parts.reserve(banks.size());
    for (const std::string& name : banks) parts.push_back(checkpoint_.bank(name));
    unify(parts);
    return sluice::pack_bank(stream_, parts, {dtype_, gating});
  }

  /// What is packed together has one format, and a plain one is that of the activations.
  void unify(std::vector<Matrices>& parts) const {
    const auto plain = sluice::parse_weight_format(name(dtype_));
    const MatrixView first = parts[0][0];
    bool fits = first.format == plain || !is_plain(first.format);
    for (const Matrices& part : parts) {
      for (const MatrixView& matrix : part) {
        fits &= matrix.format == first.format && matrix.group_size == first.group_size;
      }
    }
    if (fits) return;
    for (Matrices& part : parts) {
      for (MatrixView& matrix : part) matrix = {plain, sluice::dequantize(matrix, dtype_)};
    }
  }

  /// These tensors end to end, in the activations' type.
  [[nodiscard]] TensorView tensor(const std::vector<std::string>& names) const {
    std::vector<double> values;
    for (const std::string& name : names) {
      const TensorView part = checkpoint_.tensor(name);
      values.resize(values.size() + part.size());
      sluice::decode(part.dtype, part.data, std::span(values).last(part.size()));
    }
    const auto shape =
        names.size() == 1 ? checkpoint_.tensor(names[0]).shape : sluice::Dims{std::ssize(values)};
    return to_device(stream_, values, dtype_, shape);
  }

  [[nodiscard]] TensorView tensor_if_any(const std::vector<std::string>& names) const {
    return checkpoint_.has_tensor(names[0]) ? tensor(names) : TensorView{};
  }

  void require_rows(const std::string& layer, int64_t heads) const {
    const MatrixView matrix = checkpoint_.matrix(layer);
    const sluice::Dims expected{heads * config_.head_dim, config_.hidden};
    if (const sluice::Dims shape{matrix.n(), matrix.k()}; shape != expected) {
      std::ostringstream message;
      message << layer << ": expected " << expected << " by config.json, got " << shape;
      throw std::runtime_error(message.str());
    }
  }

  const sluice::Stream& stream_;
  const sluice::Checkpoint& checkpoint_;
  const Config& config_;
  DType dtype_;
};

}  // namespace

TensorView to_device(const sluice::Stream& stream, std::span<const double> values, DType dtype,
                     const sluice::Dims& shape) {
  const TensorView rounded = sluice::Context::host().create_stream().allocate(dtype, shape);
  sluice::encode(dtype, values, rounded.data);
  TensorView copy = stream.allocate(dtype, shape);
  stream.copy_blocking(copy, rounded);
  return copy;
}

Weights load_weights(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                     const Config& config) {
  return Loader(stream, checkpoint, config).weights();
}

}  // namespace decoder
