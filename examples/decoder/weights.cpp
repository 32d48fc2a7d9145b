#include "weights.hpp"

#include <cmath>
#include <numeric>

#include "reader.hpp"

namespace decoder {
namespace {

using sluice::DType;

/// An embedding table, whose global scale takes in a further factor.
sluice::MatrixView scaled_table(Reader& reader, const std::string& name, double factor) {
  sluice::MatrixView table = reader.matrix(name);
  if (factor != 1) {
    double scale = 1;
    if (table.global_scale.is_set())
      sluice::decode(DType::F32, table.global_scale.data, {&scale, 1});
    scale *= table.global_scale_rule == sluice::GlobalScaleRule::Divide ? 1 / factor : factor;
    table.global_scale =
        to_device(sluice::Context::host().create_stream(), {&scale, 1}, DType::F32, {1});
  }
  return sluice::upload(reader.stream(), table);
}

/// A layer's own input is (norm(projection / sqrt(hidden)) + sqrt(width) embedding) / sqrt(2).
PerLayerEmbedding read_per_layer_embedding(Reader& reader) {
  const Config& config = reader.config();
  const int64_t width = config.per_layer_width;
  const int64_t all = width * std::ssize(config.layers);
  const std::string table = reader.root() + "embed_tokens_per_layer";
  const std::string model_projection = reader.root() + "per_layer_model_projection";
  reader.require_rows(table, reader.matrix(table).n(), all);
  reader.require_rows(model_projection, all);
  Linear projection = reader.linear({model_projection});
  projection.alpha = static_cast<float>(1 / std::sqrt(config.hidden));
  std::vector<double> norm =
      reader.values(reader.root() + "per_layer_projection_norm.weight", width);
  for (double& weight : norm) weight /= std::sqrt(2);

  std::vector<double> ones(4 * width * width);
  for (int64_t row = 0; row < 2 * width; ++row) ones[row * 2 * width + row] = 1;
  const sluice::MatrixView identity{
      sluice::parse_weight_format(name(reader.dtype())),
      to_device(reader.stream(), ones, reader.dtype(), {2 * width, 2 * width})};
  return {scaled_table(reader, table, std::sqrt(static_cast<double>(width) / 2)),
          projection,
          to_device(reader.stream(), norm, DType::F32, {width}),
          {.weight = sluice::pack(reader.stream(), identity, {.gating = sluice::Gating::Halves}),
           .gate = config.gate}};
}

Layer read_layer(Reader& reader, size_t index) {
  const Config& config = reader.config();
  const LayerConfig& own = config.layers[index];
  const std::string prefix = reader.layer_prefix(index);
  Layer layer;
  if (own.mixing != Mixing::None) layer.mixer = read_mixer(reader, prefix, own);
  if (own.has_feed_forward) layer.feed_forward = read_feed_forward(reader, prefix, own);
  if (config.per_layer_width > 0) {
    reader.require_rows(prefix + "per_layer_input_gate", config.per_layer_width);
    layer.own_input = {reader.linear({prefix + "per_layer_input_gate"}),
                       reader.linear({prefix + "per_layer_projection"}),
                       reader.tensor(prefix + "post_per_layer_input_norm.weight")};
  }
  if (config.layer_scalars)
    layer.scalar = static_cast<float>(reader.values(prefix + "layer_scalar", 1)[0]);
  return layer;
}

/// With these of its layers.
Weights read_weights(Reader& reader, const std::vector<size_t>& indices) {
  const Config& config = reader.config();
  std::vector<Layer> layers;
  layers.reserve(indices.size());
  for (const size_t index : indices) layers.push_back(read_layer(reader, index));

  const std::string embedding = reader.root() + config.names.embedding;
  const std::string head = reader.first_stored({"lm_head", "language_model.lm_head"});
  // A tied model may store either of the two, or both.
  const Names matrices = reader.checkpoint().matrix_names();
  const auto stored = [&](const std::string& own, const std::string& other) {
    return config.ties_head && !std::ranges::binary_search(matrices, own) ? other : own;
  };
  Weights weights{
      .dtype = reader.dtype(),
      .embedding = scaled_table(reader, stored(embedding, head), config.embedding_scale),
      .layers = std::move(layers),
      .final_norm = reader.tensor(reader.root() + config.names.final_norm + ".weight"),
      .head = reader.linear({stored(head, embedding)})};
  weights.head.soft_cap = config.logit_cap;
  if (config.per_layer_width > 0) weights.per_layer = read_per_layer_embedding(reader);
  if (indices.size() == config.layers.size()) reader.refuse_unread_tensors();
  return weights;
}

}  // namespace

Weights load_weights(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                     const Config& config, const sluice::Shard& shard) {
  // transformers would add the adapter to the weights.
  if (const auto adapter = checkpoint.folder() / "adapter_config.json"; exists(adapter)) {
    throw std::runtime_error(adapter.string() + ": expected no adapter; merge it into the model");
  }
  std::vector<size_t> all(config.layers.size());
  std::iota(all.begin(), all.end(), 0);
  Reader reader(stream, checkpoint, config, shard);
  return read_weights(reader, all);
}

Weights load_distinct_layers(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                             Config& config) {
  const Config whole = config;
  config.layers.clear();
  Reader reader(stream, checkpoint, whole);
  const Names names = checkpoint.tensor_names();
  using Tensors = std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>>;
  std::set<std::tuple<int64_t, bool, Tensors>> kinds;
  std::vector<size_t> indices;
  for (size_t index = 0; index < whole.layers.size(); ++index) {
    const std::string prefix = reader.layer_prefix(index);
    Tensors tensors;
    for (const std::string& name : names) {
      if (!name.starts_with(prefix)) continue;
      const sluice::TensorInfo& info = checkpoint.tensor_info(name);
      tensors.emplace_back(name.substr(prefix.size()), info.dtype, info.shape);
    }
    const LayerConfig& own = whole.layers[index];
    if (!kinds.emplace(own.window, own.shares_cache, tensors).second) continue;
    indices.push_back(index);
    config.layers.push_back(own);
  }
  return read_weights(reader, indices);
}

}  // namespace decoder
