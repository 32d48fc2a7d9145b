#include "random_model.hpp"

#include <cmath>
#include <map>

#include "data.hpp"

namespace sluice::bench {
namespace {

constexpr ModelShape kShapes[] = {
    {"llama-3.1-8b", 32, 4096, 32, 8, 128, 14336, 128256},
    {"llama-3.2-1b", 16, 2048, 32, 8, 64, 8192, 128256},
    {"gpt-oss-20b", 24, 2880, 64, 8, 64, 2880, 201088, 32, 4, false, true},
    {"qwen3-30b-a3b", 48, 2048, 32, 4, 128, 768, 151936, 128, 8, true}};

decoder::Config config_of(const ModelShape& shape) {
  decoder::Config config{.hidden = shape.hidden,
                         .epsilon = 1e-5F,
                         .query_heads = shape.query_heads,
                         .rotaries = {decoder::Rotary{}},
                         .routing = {.top_k = shape.top_k, .renormalize = !shape.is_gpt_oss}};
  for (int64_t value = 0; value < shape.head_dim; value += 2) {
    config.rotaries[0].frequencies.push_back(
        std::pow(5e5, -static_cast<double>(value) / shape.head_dim));
  }
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    config.layers.push_back({.kv_heads = shape.kv_heads,
                             .head_dim = shape.head_dim,
                             .value_dim = shape.head_dim,
                             .window = shape.is_gpt_oss && layer % 2 == 0 ? 128 : 0});
  }
  if (shape.is_gpt_oss) {
    config.routing.scoring = Scoring::TopKThenSoftmax;
    config.gate = {GateFunction::ClampedSwiGLU};
  }
  return config;
}

class Builder {
 public:
  Builder(const Stream& stream, const ModelShape& shape, WeightFormat format)
      : stream_(stream), shape_(shape), format_(format) {}

  RandomModel build() {
    std::vector<decoder::Layer> layers;
    while (std::ssize(layers) < shape_.layers) layers.push_back(layer());
    const MatrixView table{
        .codes = random_activations(stream_, DType::BF16, shape_.vocabulary, shape_.hidden)};
    shared_bytes_ += stored_bytes(table);
    decoder::Weights weights{DType::BF16, table, std::move(layers), norm(), {pack(stream_, table)}};
    return {config_of(shape_), std::move(weights), shared_bytes_, expert_bytes_ / shape_.layers};
  }

 private:
  decoder::Layer layer() {
    const WeightFormat format = shape_.is_gpt_oss ? WeightFormat::BF16 : format_;
    const int64_t queries = shape_.query_heads * shape_.head_dim;
    const decoder::Mixer mixer{
        .norm = norm(),
        .core =
            decoder::GroupedAttention{
                .qkv =
                    linear(format, queries + 2 * shape_.kv_heads * shape_.head_dim, shape_.hidden),
                .query_norm = constants_if(shape_.has_head_norms, shape_.head_dim, 1),
                .key_norm = constants_if(shape_.has_head_norms, shape_.head_dim, 1),
                .sinks = constants_if(shape_.is_gpt_oss, shape_.query_heads, 1)},
        .output = linear(format, shape_.hidden, queries)};
    return {mixer, decoder::FeedForward{norm(), feed_forward()}};
  }

  decltype(decoder::FeedForward::core) feed_forward() {
    if (shape_.experts == 0) {
      return decoder::Mlp{linear(format_, 2 * shape_.inner, shape_.hidden, Gating::Halves),
                          linear(format_, shape_.hidden, shape_.inner)};
    }
    return decoder::Experts{linear(WeightFormat::BF16, shape_.experts, shape_.hidden),
                            bank(2 * shape_.inner, shape_.hidden, Gating::Halves),
                            bank(shape_.hidden, shape_.inner, Gating::None),
                            bank_bias(2 * shape_.inner), bank_bias(shape_.hidden)};
  }

  decoder::Linear linear(WeightFormat format, int64_t n, int64_t k, Gating gating = Gating::None) {
    const MatrixView weight = matrix(format, n, k);
    shared_bytes_ += stored_bytes(weight);
    return {pack(stream_, weight, {.gating = gating}), constants_if(shape_.is_gpt_oss, n, 0)};
  }

  PackedBank bank(int64_t n, int64_t k, Gating gating) {
    std::vector<MatrixView> experts;
    while (std::ssize(experts) < shape_.experts) experts.push_back(matrix(format_, n, k));
    expert_bytes_ += stored_bytes(experts[0]);
    return pack_bank(stream_, experts, {.gating = gating});
  }

  TensorView bank_bias(int64_t n) {
    if (!shape_.is_gpt_oss) return {};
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
  TensorView norm() { return constants_if(true, shape_.hidden, 1 / std::sqrt(shape_.hidden)); }

  TensorView constants_if(bool present, int64_t count, double value) {
    if (!present) return {};
    TensorView vector = stream_.allocate(DType::BF16, {count});
    stream_.fill(vector, value);
    shared_bytes_ += vector.size_bytes();
    return vector;
  }

  const Stream& stream_;
  const ModelShape& shape_;
  WeightFormat format_;
  std::map<std::tuple<WeightFormat, int64_t, int64_t>, MatrixView> drawn_;
  int64_t matrices_ = 0;
  int64_t shared_bytes_ = 0;
  int64_t expert_bytes_ = 0;
};

}  // namespace

std::span<const ModelShape> model_shapes() { return kShapes; }

RandomModel random_model(const Stream& stream, const ModelShape& shape, WeightFormat format) {
  return Builder(stream, shape, format).build();
}

}  // namespace sluice::bench
