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
  int64_t step = 1;  ///< The tokens that a step reads of each sequence: its latest, and any drafts.
  /// Only kernels whose bits depend neither on the limits above nor on the other sequences.
  bool batch_invariant = false;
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
  /// With `ranks`, the config and the weights are one rank's, and all ranks make the same calls.
  Decoder(const sluice::Stream& stream, Config config, Weights weights, const Limits& limits,
          std::optional<sluice::Communicator> ranks = {});

  /// Fills the kernel cache with what this decoder would compile on that GPU.
  void precompile(const sluice::DeviceProperties& gpu) const;

  /// Greedy until this is called. It also changes the steps that have been captured.
  void set_sampling(const Sampling& sampling);

  /// Starts anew with a prompt for each sequence, and draws its first token as a step would.
  /// `visit` is given the logits of all but each prompt's last token, in order.
  void prefill(const std::vector<Tokens>& prompts, const LogitsVisitor& visit = {});
  /// Starts anew, but draws nothing: each sequence's last token is left for the next step.
  void resume(std::vector<Tokens> sequences);

  /// Enqueues the reading of each sequence's latest token, and the drawing of its next. Capture it
  /// once, and replay it.
  void step();

  /// A step's first part: it reads tokens(), after it has taken back so many of each sequence's.
  void read_tokens(const sluice::TensorView& rejected = {});
  /// Its second part, which gives f32 logits for each of those tokens.
  void run_head(const sluice::TensorView& logits);

  /// i32 [batch * step]: the latest tokens.
  [[nodiscard]] sluice::TensorView tokens() const {
    return top(tokens_, limits_.batch * limits_.step);
  }
  /// The seeds and parameters on the device.
  [[nodiscard]] const sluice::SampleOperands& sampling() const { return sampling_; }
  /// f32 [batch, vocabulary]: what they were drawn from.
  [[nodiscard]] const sluice::TensorView& logits() const { return sampling_.logits; }
  /// i32 [batch]: the tokens before them, which the cache holds.
  [[nodiscard]] const sluice::TensorView& lengths() const { return lengths_; }
  /// i32 [rows, slots]: the experts that a layer last chose, and any shared ones in its banks.
  [[nodiscard]] sluice::TensorView routes(size_t layer) const { return states_[layer].expert_ids; }

 private:
  using View = sluice::TensorView;

  static constexpr int64_t kPageSize = 16;
  static View top(const View& view, int64_t rows) { return view.slice(0, 0, rows); }

  /// [rows, count, dim], from that column of the rows on.
  static View heads_of(const View& rows, int64_t first_column, int64_t count, int64_t dim);

  struct LayerState {
    View keys{};  ///< In MLA, the latent cache.
    View values{};
    View index_keys{};
    View index_scales{};
    View recurrent{};  ///< A slot for each sequence, as in the next.
    View convolution{};
    View expert_ids{};
  };

  /// For the layer after those that have theirs.
  [[nodiscard]] LayerState allocate_state(const LayerConfig& layer, int64_t pages) const;
  void allocate_recurrent_state(LayerState& state) const;

  /// A prompt's rows in a chunk.
  struct Piece {
    int64_t sequence, begin, end;
    bool is_last;
  };
  using ChunkVisitor = std::function<void(int64_t rows, const std::vector<Piece>& pieces)>;
  /// Empties the caches, and fills them again. `visit` finds each chunk's rows in `hidden_`.
  void read_prompts(const std::vector<Tokens>& prompts, const ChunkVisitor& visit);

  void run_layers(int64_t rows, int64_t longest_query, const View& rejected = {});

  // A layer's first half. Each returns the input of its output projection.
  View run_attention(size_t layer, const Mixer& mixer, const View& hidden, int64_t longest_query);
  View run_latent_attention(size_t layer, const Mixer& mixer, const View& hidden,
                            int64_t longest_query);
  View run_recurrence(size_t layer, const Mixer& mixer, const View& hidden, int64_t longest_query);
  /// For a layer that stores no keys: returns the queries after their norm and RoPE.
  View prepare_queries(const sluice::AttentionSpec& spec,
                       const sluice::AttentionOperands& operands);
  /// Writes `chosen`: the slots that each row attends to.
  void run_indexer(size_t layer, const Indexer& weights, const View& normalized,
                   const View& query_latent, int64_t longest_query, const View& chosen);

  // Its second half. `scale` is as in add_linear.
  void run_feed_forward(size_t layer, const FeedForward& weights, const View& hidden, float scale);
  View run_gate_up(const Mlp& mlp, const View& norm, const View& input);
  void run_experts(size_t layer, const Experts& experts, const View& norm, const View& hidden);
  /// Runs the router. It returns what mix() needs but for the input, the output and what is added.
  sluice::MoeOperands route(size_t layer, const Experts& experts, const View& norm,
                            const View& hidden, const View& normalized);
  void mix(const Experts& experts, const sluice::MoeOperands& operands);
  [[nodiscard]] sluice::RoutingSpec routing_of(const Experts& experts) const;

  void embed_per_layer(const PerLayerEmbedding& weights, const View& hidden);
  void add_per_layer_input(size_t layer, const PerLayerEmbedding& shared,
                           const PerLayerInput& weights, const View& hidden);

  /// The GEMM of the rows after their norm, if one is set. `normalized` may receive that too.
  void project(const Linear& linear, const View& norm, const View& input, const View& output,
               const View& normalized = {}, std::optional<float> epsilon = {});
  /// The same with several GEMMs, into the columns of one scratch buffer.
  View project_side_by_side(const std::vector<Linear>& linears, const View& norm,
                            const View& hidden);
  void multiply(const Linear& linear, const View& input, const View& output);
  /// Adds the GEMM to the hidden rows. With a norm, that comes first, and the sum is then scaled.
  void add_linear(const Linear& linear, const View& input, const View& hidden,
                  const View& post_norm = {}, float scale = 1);
  void run_linear(const Linear& linear, sluice::LinearOperands operands);
  void normalize(const View& norm, const View& input, const View& output);
  /// sum = (sum + norm(input)) * scale.
  void add_normalized(const View& norm, const View& input, const View& sum, float scale = 1);
  /// Makes each rank's part of the rows their sum over all ranks.
  void sum_over_ranks(const View& rows) const;
  /// The rows on the first rank, and nothing on the others, so that such a sum has them once.
  [[nodiscard]] View on_first_rank(const View& rows) const;
  /// A buffer that all layers share, taken when it is first asked for.
  View scratch(const std::string& name, sluice::DType dtype, int64_t rows, int64_t columns);
  View rows_like(const std::string& name, const View& rows) {
    return scratch(name, rows.dtype, rows.shape[0], rows.shape[1]);
  }
  void check_prompts(const std::vector<Tokens>& prompts) const;

  sluice::Stream stream_;
  Config config_;
  Weights weights_;
  Limits limits_;
  int64_t max_rows_;
  std::optional<sluice::Communicator> ranks_;

  sluice::AdvancePlan advance_;
  sluice::SamplePlan sample_;
  Plans<sluice::EmbeddingPlan> embeddings_;
  Plans<sluice::LinearPlan> linears_;
  Plans<sluice::RmsNormPlan> norms_;
  Plans<sluice::CacheWritePlan> cache_writes_;
  Plans<sluice::AttentionPlan> attentions_;
  Plans<sluice::LatentWritePlan> latent_writes_;
  Plans<sluice::HeadLinearPlan> head_linears_;
  Plans<sluice::LatentAttentionPlan> latent_attentions_;
  Plans<sluice::IndexerWritePlan> indexer_writes_;
  Plans<sluice::IndexerScoresPlan> indexer_scores_;
  Plans<sluice::TopKPlan> top_ks_;
  Plans<sluice::RecurrentPlan> recurrences_;
  Plans<sluice::RoutingPlan> routings_;
  Plans<sluice::SelectRowsPlan> selects_;
  Plans<sluice::MoePlan> mixtures_;

  std::map<std::pair<std::string, int64_t>, View> scratch_;
  std::vector<LayerState> states_;
  std::vector<View> rotary_tables_;
  View page_table_, lengths_;
  View tokens_, starts_, positions_, slots_, hidden_;
  View step_starts_;  ///< What `starts_` holds once the prompts are read.
  View no_slots_;     ///< All -1.
  View state_slots_;  ///< Each sequence has that of its own number.
  sluice::SampleOperands sampling_;
};

}  // namespace decoder
