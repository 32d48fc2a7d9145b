#include "random_model.hpp"

#include <cmath>
#include <map>

#include "data.hpp"

namespace sluice::bench {
namespace {

using decoder::Mixing;
using enum Family;

constexpr ModelShape kShapes[] = {
    {"llama-3.1-8b", Llama, 32, 4096, 32, 8, 128, 14336, 128256},
    {"llama-3.2-1b", Llama, 16, 2048, 32, 8, 64, 8192, 128256},
    {"gpt-oss-20b", GptOss, 24, 2880, 64, 8, 64, 2880, 201088, 32, 4},
    {"qwen3-30b-a3b", Qwen3, 48, 2048, 32, 4, 128, 768, 151936, 128, 8},
    {"deepseek-v2-lite", DeepSeek, 27, 2048, 16, 16, 192, 1408, 102400, 64, 6},
    {"qwen3.5-9b", Qwen35, 32, 4096, 16, 4, 256, 12288, 248320}};
constexpr int64_t kDeepSeekMlpInner = 10944;

decoder::Config config_of(const ModelShape& shape) {
  const Family family = shape.family;
  decoder::Config config{.hidden = shape.hidden,
                         .epsilon = 1e-5F,
                         .query_heads = shape.query_heads,
                         .output_gate = family == Qwen35,
                         .rotaries = {decoder::Rotary{}},
                         .routing = {.top_k = shape.top_k, .renormalize = family == Qwen3}};
  const int64_t rotary_dim = family == Qwen35 || family == DeepSeek ? 64 : shape.head_dim;
  for (int64_t value = 0; value < rotary_dim; value += 2)
    config.rotaries[0].frequencies.push_back(
        std::pow(5e5, -static_cast<double>(value) / rotary_dim));
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    config.layers.push_back({.mixing = family == DeepSeek                  ? Mixing::Latent
                                       : family == Qwen35 && layer % 4 < 3 ? Mixing::Recurrent
                                                                           : Mixing::Attention,
                             .kv_heads = shape.kv_heads,
                             .head_dim = shape.head_dim,
                             .value_dim = shape.head_dim,
                             .window = family == GptOss && layer % 2 == 0 ? 128 : 0,
                             .experts = family == DeepSeek && layer == 0 ? 0 : shape.experts});
  }
  if (family == GptOss) {
    config.routing.scoring = Scoring::TopKThenSoftmax;
    config.gate = {GateFunction::ClampedSwiGLU};
  }
  if (family == DeepSeek)
    config.latent = {
        .latent_dim = 512, .plain_dim = 128, .rotary_dim = 64, .value_dim = 128, .scale = 0.07};
  if (family == Qwen35)
    config.recurrent.spec = {
        .heads = 32, .key_heads = 16, .conv_width = 4, .norm = GatedNorm::ThenSilu};
  return config;
}

class Builder {
 public:
  Builder(const Stream& stream, const ModelShape& shape, WeightFormat format)
      : stream_(stream), shape_(shape), format_(format), config_(config_of(shape)) {}

  RandomModel build() {
    std::vector<decoder::Layer> layers;
    for (const decoder::LayerConfig& own : config_.layers)
      layers.push_back(
          {mixer(own.mixing), decoder::FeedForward{norm(), feed_forward(own.experts > 0)}});
    const MatrixView table{
        .codes = random_activations(stream_, DType::BF16, shape_.vocabulary, shape_.hidden)};
    shared_bytes_ += stored_bytes(table);
    decoder::Weights weights{DType::BF16, table, std::move(layers), norm(), {pack(stream_, table)}};
    return {config_, std::move(weights), shared_bytes_, expert_bytes_, active_weights_};
  }

 private:
  [[nodiscard]] bool is_gpt_oss() const { return shape_.family == GptOss; }
  [[nodiscard]] int64_t shared_experts() const { return shape_.family == DeepSeek ? 2 : 0; }

  decoder::Mixer mixer(Mixing mixing) {
    if (mixing == Mixing::Latent) return latent_attention();
    if (mixing == Mixing::Recurrent) return delta_net();
    const WeightFormat format = is_gpt_oss() ? WeightFormat::BF16 : format_;
    const int64_t queries = shape_.query_heads * shape_.head_dim;
    const int64_t width =
        (config_.output_gate ? 2 : 1) * queries + 2 * shape_.kv_heads * shape_.head_dim;
    const bool has_norms = shape_.family == Qwen3 || shape_.family == Qwen35;
    return {
        .norm = norm(),
        .core =
            decoder::GroupedAttention{.qkv = linear(format, width, shape_.hidden),
                                      .query_norm = constants_if(has_norms, shape_.head_dim, 1),
                                      .key_norm = constants_if(has_norms, shape_.head_dim, 1),
                                      .sinks = constants_if(is_gpt_oss(), shape_.query_heads, 1)},
        .output = linear(format, shape_.hidden, queries)};
  }

  decoder::Mixer latent_attention() {
    const decoder::LatentConfig& sizes = config_.latent;
    const int64_t heads = shape_.query_heads;
    const MatrixView up =
        matrix(format_, heads * (sizes.plain_dim + sizes.value_dim), sizes.latent_dim);
    shared_bytes_ += stored_bytes(up);
    active_weights_ += up.n() * up.k();
    return {
        norm(),
        decoder::LatentAttention{
            linear(format_, heads * shape_.head_dim + sizes.latent_dim + sizes.rotary_dim,
                   shape_.hidden),
            constants({sizes.latent_dim}, 1 / std::sqrt(sizes.latent_dim)), upload(stream_, up)},
        linear(format_, shape_.hidden, heads * sizes.value_dim)};
  }

  decoder::Mixer delta_net() {
    const RecurrentSpec& spec = config_.recurrent.spec;
    const int64_t values = spec.heads * spec.value_dim;
    decoder::LinearAttention core;
    core.inputs = {linear(format_, spec.channels() + values + 2 * spec.heads, shape_.hidden)};
    core.conv_weight = constants({spec.channels(), spec.conv_width}, 0.25, DType::F32);
    core.a_log = constants({spec.heads}, -2, DType::F32);
    core.dt_bias = constants({spec.heads}, 0, DType::F32);
    core.norm = constants({spec.value_dim}, 1, DType::F32);
    return {norm(), core, linear(format_, shape_.hidden, values)};
  }

  decoder::Mlp mlp(int64_t inner) {
    return {linear(format_, 2 * inner, shape_.hidden, Gating::Halves),
            linear(format_, shape_.hidden, inner)};
  }

  decltype(decoder::FeedForward::core) feed_forward(bool has_experts) {
    if (!has_experts) return mlp(shape_.family == DeepSeek ? kDeepSeekMlpInner : shape_.inner);
    expert_bytes_ = 0;
    decoder::Experts experts{linear(WeightFormat::BF16, shape_.experts, shape_.hidden),
                             bank(2 * shape_.inner, shape_.hidden, Gating::Halves),
                             bank(shape_.hidden, shape_.inner, Gating::None),
                             bank_bias(2 * shape_.inner), bank_bias(shape_.hidden)};
    experts.shared_in_banks = shared_experts();
    return experts;
  }

  decoder::Linear linear(WeightFormat format, int64_t n, int64_t k, Gating gating = Gating::None) {
    const MatrixView weight = matrix(format, n, k);
    shared_bytes_ += stored_bytes(weight);
    active_weights_ += n * k;
    return {pack(stream_, weight, {.gating = gating}), constants_if(is_gpt_oss(), n, 0)};
  }

  PackedBank bank(int64_t n, int64_t k, Gating gating) {
    std::vector<MatrixView> experts;
    while (std::ssize(experts) < shape_.experts + shared_experts())
      experts.push_back(matrix(format_, n, k));
    expert_bytes_ += stored_bytes(experts[0]);
    active_weights_ += (shape_.top_k + shared_experts()) * n * k;
    return pack_bank(stream_, experts, {.gating = gating});
  }

  TensorView bank_bias(int64_t n) {
    if (!is_gpt_oss()) return {};
    TensorView bias = stream_.allocate(DType::BF16, {shape_.experts, n});
    stream_.fill(bias, 0);
    expert_bytes_ += byte_size(bias.dtype, n);
    return bias;
  }

  /// Windows on one taller matrix differ from each other, and need only that one to be drawn.
  MatrixView matrix(WeightFormat format, int64_t n, int64_t k) {
    constexpr int64_t kWindows = 37;
    constexpr int64_t kStep = 128;
    MatrixView& tall = drawn_[{format, n, k}];
    if (!tall.codes.is_set())
      tall = upload(stream_, random_weight(format, n + kWindows * kStep, k));
    const int64_t first = matrices_++ % kWindows * kStep;
    return slice_rows(tall, first, first + n);
  }

  /// It leaves rows of length 1, so that their products with the weights stay moderate.
  TensorView norm() { return constants({shape_.hidden}, 1 / std::sqrt(shape_.hidden)); }

  TensorView constants_if(bool present, int64_t count, double value) {
    return present ? constants({count}, value) : TensorView{};
  }

  TensorView constants(const Dims& shape, double value, DType dtype = DType::BF16) {
    TensorView vector = stream_.allocate(dtype, shape);
    stream_.fill(vector, value);
    shared_bytes_ += vector.size_bytes();
    return vector;
  }

  const Stream& stream_;
  const ModelShape& shape_;
  WeightFormat format_;
  decoder::Config config_;
  std::map<std::tuple<WeightFormat, int64_t, int64_t>, MatrixView> drawn_;
  int64_t matrices_ = 0;
  int64_t shared_bytes_ = 0;
  int64_t expert_bytes_ = 0;
  int64_t active_weights_ = 0;
};

}  // namespace

std::span<const ModelShape> model_shapes() { return kShapes; }

RandomModel random_model(const Stream& stream, const ModelShape& shape, WeightFormat format) {
  return Builder(stream, shape, format).build();
}

}  // namespace sluice::bench
