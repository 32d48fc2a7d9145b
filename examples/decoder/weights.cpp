#include "weights.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <sstream>

namespace decoder {
namespace {

using sluice::DType;
using sluice::Gating;
using sluice::MatrixView;
using sluice::TensorView;
using Matrices = std::vector<MatrixView>;
using Names = std::vector<std::string>;

constexpr std::string_view kLayers = "model.layers.";

/// Rotary frequencies, which come from the config, and the means to round activations and the
/// cache, which stay at 16 bits here.
constexpr auto kNeedlessEndings = std::to_array<std::string_view>(
    {".inv_freq", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias",
     ".input_scale", ".input_scale_ub", ".output_scale", "_zero_point", "._amax"});

/// Reads the tensors that the config calls for, by the names that transformers gives them.
class Loader {
 public:
  Loader(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint, const Config& config)
      : stream_(stream),
        checkpoint_(checkpoint),
        config_(config),
        dtype_(checkpoint.tensor("model.norm.weight").dtype == DType::F16 ? DType::F16
                                                                          : DType::BF16) {}

  /// With these of its layers.
  [[nodiscard]] Weights weights(const std::vector<size_t>& indices) {
    std::vector<Layer> layers;
    layers.reserve(indices.size());
    for (const size_t index : indices) layers.push_back(layer(index));

    // A tied model may store either of the two, or both.
    const Names matrices = checkpoint_.matrix_names();
    const auto stored = [&](const char* own, const char* other) {
      return config_.ties_head && !std::ranges::binary_search(matrices, own) ? other : own;
    };
    Weights weights{
        .dtype = dtype_,
        .embedding = sluice::upload(stream_, matrix(stored("model.embed_tokens", "lm_head"))),
        .layers = std::move(layers),
        .final_norm = tensor("model.norm.weight"),
        .head = linear({stored("lm_head", "model.embed_tokens")}, false)};
    if (indices.size() == config_.layers.size()) refuse_unread_tensors();
    return weights;
  }

 private:
  [[nodiscard]] Layer layer(size_t index) {
    const std::string prefix = std::string(kLayers) + std::to_string(index) + ".";
    const LayerConfig& own = config_.layers[index];
    const std::string attention = prefix + "self_attn.";
    using Attention = decltype(Layer::attention);
    return {.attention_norm = tensor(prefix + "input_layernorm.weight"),
            .attention = config_.latent
                             ? Attention(latent_attention(attention, *config_.latent, own))
                             : Attention(grouped_attention(attention, own)),
            .attention_output = linear({attention + "o_proj"}, config_.output_bias),
            .feed_forward_norm = tensor(prefix + "post_attention_layernorm.weight"),
            .feed_forward = feed_forward(prefix + "mlp.", own.experts)};
  }

  [[nodiscard]] GroupedAttention grouped_attention(const std::string& attention,
                                                   const LayerConfig& own) {
    require_rows(attention + "q_proj", config_.query_heads * config_.head_dim);
    require_rows(attention + "k_proj", own.kv_heads * config_.head_dim);
    require_rows(attention + "v_proj", own.kv_heads * config_.value_dim);
    const bool has_sink_bias = checkpoint_.has_tensor(attention + "attention_sink_bias");
    const auto tensor_if = [&](bool exists, const char* name) {
      return exists ? tensor(attention + name) : TensorView{};
    };
    return {.qkv = linear({attention + "q_proj", attention + "k_proj", attention + "v_proj"},
                          config_.qkv_bias),
            .query_norm = tensor_if(config_.head_norms, "q_norm.weight"),
            .key_norm = tensor_if(config_.head_norms, "k_norm.weight"),
            .sinks = tensor_if(own.sinks, has_sink_bias ? "attention_sink_bias" : "sinks")};
  }

  [[nodiscard]] LatentAttention latent_attention(const std::string& attention,
                                                 const LatentConfig& sizes,
                                                 const LayerConfig& own) {
    const int64_t rank = sizes.query_rank;
    const int64_t queries = config_.query_heads * (sizes.plain_dim + sizes.rotary_dim);
    const std::string query = attention + (rank > 0 ? "q_a_proj" : "q_proj");
    require_rows(query, rank > 0 ? rank : queries);
    require_rows(attention + "kv_a_proj_with_mqa", sizes.latent_dim + sizes.rotary_dim);
    require_rows(attention + "kv_b_proj",
                 config_.query_heads * (sizes.plain_dim + config_.value_dim), sizes.latent_dim);
    LatentAttention weights{linear({query, attention + "kv_a_proj_with_mqa"}, config_.qkv_bias),
                            tensor(attention + "kv_a_layernorm.weight"),
                            sluice::upload(stream_, matrix(attention + "kv_b_proj"))};
    if (rank == 0) return weights;
    require_rows(attention + "q_b_proj", queries, rank);
    weights.query_norm = tensor(attention + "q_a_layernorm.weight");
    weights.query_up = linear({attention + "q_b_proj"}, false);
    if (config_.indexer && own.indexes)
      weights.indexer = indexer(attention + "indexer.", *config_.indexer, rank);
    return weights;
  }

  [[nodiscard]] Indexer indexer(const std::string& prefix, const IndexerConfig& sizes,
                                int64_t rank) {
    require_rows(prefix + "wq_b", sizes.heads * sizes.head_dim, rank);
    require_rows(prefix + "wk", sizes.head_dim);
    require_rows(prefix + "weights_proj", sizes.heads);
    return {
        linear({prefix + "wq_b"}, false), linear({prefix + "wk", prefix + "weights_proj"}, false),
        tensor(prefix + "k_norm.weight", DType::F32), tensor(prefix + "k_norm.bias", DType::F32)};
  }

  [[nodiscard]] Mlp gated_mlp(const std::string& mlp) {
    return {linear({mlp + "gate_proj", mlp + "up_proj"}, config_.mlp_bias, Gating::Halves),
            linear({mlp + "down_proj"}, config_.mlp_bias)};
  }

  [[nodiscard]] std::variant<Mlp, Experts> feed_forward(const std::string& mlp, int64_t count) {
    if (count == 0) return gated_mlp(mlp);
    require_rows(mlp + config_.router, count);
    // This bias alone has no default in transformers.
    if (config_.mlp_bias) (void)checkpoint_.tensor_info(mlp + config_.router + ".bias");
    const std::string experts = mlp + "experts.";
    const bool is_joined =
        std::ranges::binary_search(checkpoint_.bank_names(), experts + "gate_up_proj");
    const Names gate_up = is_joined ? Names{"gate_up_proj"} : Names{"gate_proj", "up_proj"};
    return Experts{
        .router = linear({mlp + config_.router}, config_.mlp_bias),
        .gate_up =
            bank(experts, gate_up, count, is_joined ? config_.stacked_gating : Gating::Halves),
        .down = bank(experts, {"down_proj"}, count, Gating::None),
        .gate_up_bias = bank_bias(experts, gate_up, count),
        .down_bias = bank_bias(experts, {"down_proj"}, count),
        .selection_bias = config_.selection_bias
                              ? tensor(mlp + "gate.e_score_correction_bias", DType::F32)
                              : TensorView{},
        .shared = config_.shared_expert ? std::optional(gated_mlp(mlp + "shared_experts."))
                                        : std::nullopt};
  }

  /// Layers with one input are joined, to be one GEMM.
  [[nodiscard]] Linear linear(const Names& layers, bool has_bias, Gating gating = Gating::None) {
    std::vector<Matrices> parts(1);
    std::vector<double> bias;
    for (const std::string& layer : layers) {
      parts[0].push_back(matrix(layer));
      if (has_bias) append_bias(layer + ".bias", {parts[0].back().n()}, bias);
    }
    unify(parts);
    return {sluice::pack(stream_, parts[0], {dtype_, gating}),
            has_bias ? to_device(stream_, bias, dtype_, {std::ssize(bias)}) : TensorView{}};
  }

  [[nodiscard]] sluice::PackedBank bank(const std::string& experts, const Names& projections,
                                        int64_t count, Gating gating) {
    std::vector<Matrices> parts;
    parts.reserve(projections.size());
    for (const std::string& projection : projections) {
      const std::string name = experts + projection;
      const sluice::BankInfo& info = checkpoint_.bank_info(name);
      require_shape(name, {info.experts}, {count});
      parts.push_back(checkpoint_.bank(name));
      note_read(info.stacked_tensors);
      for (int64_t index = 0; info.stacked_tensors.empty() && index < count; ++index) {
        note_read(checkpoint_.matrix_tensor_names(expert_name(experts, index, projection)));
      }
    }
    unify(parts);
    return sluice::pack_bank(stream_, parts, {dtype_, gating});
  }

  /// [experts, N], from one tensor or from one for each expert and projection.
  [[nodiscard]] TensorView bank_bias(const std::string& experts, const Names& projections,
                                     int64_t count) {
    if (!config_.mlp_bias) return {};
    const int64_t n = checkpoint_.bank_info(experts + projections[0]).n;
    std::vector<double> bias;
    if (const std::string stacked = experts + projections[0] + "_bias";
        projections.size() == 1 && checkpoint_.has_tensor(stacked)) {
      append_bias(stacked, {count, n}, bias);
    } else {
      for (int64_t index = 0; index < count; ++index) {
        for (const std::string& projection : projections) {
          append_bias(expert_name(experts, index, projection) + ".bias", {n}, bias);
        }
      }
    }
    return to_device(stream_, bias, dtype_, {count, std::ssize(bias) / count});
  }

  static std::string expert_name(const std::string& experts, int64_t index,
                                 const std::string& projection) {
    return experts + std::to_string(index) + "." + projection;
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

  [[nodiscard]] MatrixView matrix(const std::string& layer) {
    note_read(checkpoint_.matrix_tensor_names(layer));
    return checkpoint_.matrix(layer);
  }

  /// By default in the activations' type.
  [[nodiscard]] TensorView tensor(const std::string& name, std::optional<DType> dtype = {}) {
    note_read({name});
    return to_device(stream_, values_of(name), dtype.value_or(dtype_),
                     checkpoint_.tensor(name).shape);
  }

  /// A bias that is missing is zero, as in transformers.
  void append_bias(const std::string& name, const sluice::Dims& shape, std::vector<double>& bias) {
    if (!checkpoint_.has_tensor(name)) return bias.resize(bias.size() + element_count(shape));
    require_shape(name, checkpoint_.tensor(name).shape, shape);
    note_read({name});
    std::ranges::copy(values_of(name), std::back_inserter(bias));
  }

  [[nodiscard]] std::vector<double> values_of(const std::string& name) const {
    const TensorView stored = checkpoint_.tensor(name);
    std::vector<double> values(stored.size());
    sluice::decode(stored.dtype, stored.data, values);
    return values;
  }

  void note_read(const Names& names) { read_.insert(names.begin(), names.end()); }

  /// A tensor that nothing read means that this is another model than the config describes.
  void refuse_unread_tensors() const {
    for (const std::string& name : checkpoint_.tensor_names()) {
      if (read_.contains(name) || !affects_logits(name)) continue;
      throw std::runtime_error(name + ": expected no such tensor in the model that config.json " +
                               "describes, so the decoder cannot apply it");
    }
  }

  [[nodiscard]] bool affects_logits(const std::string& name) const {
    // Other heads and further layers serve training, or drafting.
    if (!name.starts_with("model.") && !name.starts_with("lm_head.")) return false;
    if (name.starts_with("model.mtp.")) return false;
    if (name.starts_with(kLayers) &&
        std::strtoull(name.c_str() + kLayers.size(), nullptr, 10) >= config_.layers.size()) {
      return false;
    }
    // AutoGPTQ gives every layer a bias, of zeros where it had none.
    if (name.ends_with(".bias")) {
      return std::ranges::any_of(values_of(name), [](double value) { return value != 0; });
    }
    return std::ranges::none_of(kNeedlessEndings, [&](auto end) { return name.ends_with(end); });
  }

  /// By default it takes the hidden rows.
  void require_rows(const std::string& layer, int64_t rows,
                    std::optional<int64_t> columns = {}) const {
    const MatrixView matrix = checkpoint_.matrix(layer);
    require_shape(layer, {matrix.n(), matrix.k()}, {rows, columns.value_or(config_.hidden)});
  }

  static void require_shape(const std::string& name, const sluice::Dims& shape,
                            const sluice::Dims& expected) {
    if (shape == expected) return;
    std::ostringstream message;
    message << name << ": expected " << expected << " by config.json, got " << shape;
    throw std::runtime_error(message.str());
  }

  const sluice::Stream& stream_;
  const sluice::Checkpoint& checkpoint_;
  const Config& config_;
  DType dtype_;
  std::set<std::string> read_;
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
  // transformers would add the adapter to the weights.
  if (const auto adapter = checkpoint.folder() / "adapter_config.json"; exists(adapter)) {
    throw std::runtime_error(adapter.string() + ": expected no adapter; merge it into the model");
  }
  std::vector<size_t> all(config.layers.size());
  std::iota(all.begin(), all.end(), 0);
  return Loader(stream, checkpoint, config).weights(all);
}

Weights load_distinct_layers(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                             Config& config) {
  const Config whole = config;
  config.layers.clear();
  const Names names = checkpoint.tensor_names();
  using Tensors = std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>>;
  std::set<std::pair<int64_t, Tensors>> kinds;
  std::vector<size_t> indices;
  for (size_t index = 0; index < whole.layers.size(); ++index) {
    const std::string prefix = std::string(kLayers) + std::to_string(index) + ".";
    Tensors tensors;
    for (const std::string& name : names) {
      if (!name.starts_with(prefix)) continue;
      const sluice::TensorInfo& info = checkpoint.tensor_info(name);
      tensors.emplace_back(name.substr(prefix.size()), info.dtype, info.shape);
    }
    if (!kinds.emplace(whole.layers[index].window, tensors).second) continue;
    indices.push_back(index);
    config.layers.push_back(whole.layers[index]);
  }
  return Loader(stream, checkpoint, whole).weights(indices);
}

}  // namespace decoder
