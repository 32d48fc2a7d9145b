#pragma once

#include <deque>
#include <functional>
#include <map>

#include "weights.hpp"

namespace decoder {

using Tokens = std::vector<int>;
using LogitsVisitor = std::function<void(const sluice::TensorView& logits)>;

struct Limits {
  int64_t batch = 1;
  int64_t context = 0;  ///< The most tokens of one sequence.
  int64_t chunk = 512;  ///< The most that are prefilled at once.
};

struct Sampling {
  double temperature = 0;
  int top_k = 0;
  double top_p = 1;
  uint64_t seed = 0;
};

/// One plan for each spec, made when it is first asked for.
template <class Plan>
struct Plans : std::deque<Plan> {
  const Plan& get(const sluice::Stream& stream, const typename Plan::Spec& spec) {
    const auto found = std::ranges::find(*this, spec, &Plan::spec);
    return found != this->end() ? *found : this->emplace_back(stream, spec);
  }
};

/// A batch of sequences, with all their state on the device.
class Decoder {
 public:
  Decoder(const sluice::Stream& stream, Config config, Weights weights, const Limits& limits);

  /// Fills the kernel cache with what this decoder would compile on that GPU.
  void precompile(const sluice::DeviceProperties& gpu) const;

  /// Greedy until this is called. It also changes the steps that have been captured.
  void set_sampling(const Sampling& sampling);

  /// Starts anew with a prompt for each sequence. Their last tokens are left for the first step.
  /// `visit` is given the logits of the others, in order.
  void prefill(const std::vector<Tokens>& prompts, const LogitsVisitor& visit = {});

  /// Enqueues the reading of each sequence's latest token, and the drawing of its next. Capture it
  /// once, and replay it.
  void step();

  /// i32 [batch]: the latest tokens.
  [[nodiscard]] sluice::TensorView tokens() const { return tokens_.slice(0, 0, limits_.batch); }
  /// f32 [batch, vocabulary]: what they were drawn from.
  [[nodiscard]] const sluice::TensorView& logits() const { return sampling_.logits; }
  /// i32 [batch]: the tokens before them, which the cache holds.
  [[nodiscard]] const sluice::TensorView& lengths() const { return lengths_; }
  /// i32 [rows, top_k]: the experts that a layer last chose.
  [[nodiscard]] sluice::TensorView routes(size_t layer) const { return states_[layer].expert_ids; }

 private:
  static constexpr int64_t kPageSize = 16;
  static sluice::TensorView top(const sluice::TensorView& view, int64_t rows) {
    return view.slice(0, 0, rows);
  }

  /// [rows, count, dim], from that column of the rows on.
  static sluice::TensorView heads_of(const sluice::TensorView& rows, int64_t first_column,
                                     int64_t count, int64_t dim);

  struct LayerState {
    sluice::TensorView keys{};  ///< In MLA, the latent cache.
    sluice::TensorView values{};
    sluice::TensorView index_keys{};
    sluice::TensorView index_scales{};
    sluice::TensorView expert_ids{};
  };

  [[nodiscard]] LayerState allocate_state(const LayerConfig& layer, int64_t pages) const;

  void run_layers(int64_t rows, int64_t longest_query);
  void run_attention(size_t layer, const sluice::TensorView& hidden, int64_t longest_query);
  void run_latent_attention(size_t layer, const sluice::TensorView& hidden, int64_t longest_query);
  /// Writes `chosen`: the slots that each row attends to.
  void run_indexer(size_t layer, const Indexer& weights, const sluice::TensorView& normalized,
                   const sluice::TensorView& query_latent, int64_t longest_query,
                   const sluice::TensorView& chosen);
  void run_feed_forward(size_t layer, const sluice::TensorView& hidden);
  void run_head(const sluice::TensorView& logits);

  /// The GEMM of the hidden rows after a norm, which `normalized` also receives if it is set.
  void project(const Linear& linear, const sluice::TensorView& norm,
               const sluice::TensorView& hidden, const sluice::TensorView& output,
               const sluice::TensorView& normalized = {}, std::optional<float> epsilon = {});
  void multiply(const Linear& linear, const sluice::TensorView& input,
                const sluice::TensorView& output);
  void add_linear(const Linear& linear, const sluice::TensorView& input,
                  const sluice::TensorView& hidden);
  /// A buffer that all layers share, taken when it is first asked for.
  sluice::TensorView scratch(const std::string& name, sluice::DType dtype, int64_t rows,
                             int64_t columns);
  void load_batch(std::span<const int> tokens, const Tokens& starts);
  void check_prompts(const std::vector<Tokens>& prompts) const;

  sluice::Stream stream_;
  Config config_;
  Weights weights_;
  Limits limits_;
  int64_t max_rows_;

  sluice::AdvancePlan advance_;
  sluice::EmbeddingPlan embed_;
  sluice::SamplePlan sample_;
  Plans<sluice::LinearPlan> linears_;
  Plans<sluice::CacheWritePlan> cache_writes_;
  Plans<sluice::AttentionPlan> attentions_;
  Plans<sluice::LatentWritePlan> latent_writes_;
  Plans<sluice::HeadLinearPlan> head_linears_;
  Plans<sluice::LatentAttentionPlan> latent_attentions_;
  Plans<sluice::IndexerWritePlan> indexer_writes_;
  Plans<sluice::IndexerScoresPlan> indexer_scores_;
  Plans<sluice::TopKPlan> top_ks_;
  Plans<sluice::RoutingPlan> routings_;
  Plans<sluice::MoePlan> mixtures_;

  std::map<std::pair<std::string, int64_t>, sluice::TensorView> scratch_;
  std::vector<LayerState> states_;
  std::vector<sluice::TensorView> rotary_tables_;
  sluice::TensorView page_table_, lengths_;
  sluice::TensorView tokens_, starts_, positions_, slots_, hidden_;
  sluice::SampleOperands sampling_;
};

}  // namespace decoder
