#include "decoder.hpp"

#include <cmath>
#include <future>
#include <numeric>

namespace decoder {
namespace {

using sluice::DType;
using sluice::TensorView;

/// Each position's cosines, then its sines.
TensorView rotary_table(const sluice::Stream& stream, const Rotary& rotary, int64_t positions) {
  const int64_t pairs = std::ssize(rotary.frequencies);
  std::vector<double> values(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * rotary.frequencies[pair];
      values[position * 2 * pairs + pair] = rotary.amplitude * std::cos(angle);
      values[position * 2 * pairs + pairs + pair] = rotary.amplitude * std::sin(angle);
    }
  }
  return to_device(stream, values, DType::F32, {positions, 2 * pairs});
}

template <class T>
std::vector<T> counting(int64_t count, T first = 0) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

}  // namespace

Decoder::Decoder(const sluice::Stream& stream, Config config, Weights weights, const Limits& limits,
                 std::optional<sluice::Communicator> ranks)
    : stream_(stream),
      config_(std::move(config)),
      weights_(std::move(weights)),
      limits_(limits),
      max_rows_(std::max(limits.batch * limits.step, limits.chunk)),
      ranks_(std::move(ranks)),
      advance_(stream, {.page_size = kPageSize}),
      sample_(stream, {.vocabulary = weights_.head.weight.spec().n, .logits = DType::F32}) {
  if (limits.batch_invariant && config_.has_recurrent_layers()) {
    throw std::runtime_error(
        "batch invariance: expected a model with no recurrent layers, whose "
        "prefill and decode round differently, got one that has them");
  }
  const int64_t batch = limits.batch;
  const int64_t pages = (limits.context + kPageSize - 1) / kPageSize;
  for (const LayerConfig& layer : config_.layers)
    states_.push_back(allocate_state(layer, batch * pages));
  // A server would deal pages out as sequences grow. Here each has its own from the start.
  page_table_ = stream.allocate(DType::I32, {batch, pages});
  stream.copy_blocking(page_table_.reshape({batch * pages}),
                       sluice::host_view(counting<int>(batch * pages)));
  for (const Rotary& rotary : config_.rotaries) {
    rotary_tables_.push_back(rotary_table(stream, rotary, pages * kPageSize));
  }
  lengths_ = stream.allocate<int>(batch);
  starts_ = stream.allocate<int>(batch + 1);
  Tokens step_starts = counting<int>(batch + 1);
  for (int& start : step_starts) start *= static_cast<int>(limits.step);
  step_starts_ = stream.allocate<int>(batch + 1);
  stream.copy_blocking(step_starts_, sluice::host_view(step_starts));
  tokens_ = stream.allocate<int>(max_rows_);
  positions_ = stream.allocate<int>(max_rows_);
  slots_ = stream.allocate<int>(max_rows_);
  no_slots_ = stream.allocate<int>(max_rows_);
  stream.fill(no_slots_, -1);
  state_slots_ = stream.allocate<int>(batch);
  stream.copy_blocking(state_slots_, sluice::host_view(counting<int>(batch)));
  hidden_ = stream.allocate(weights_.dtype, {max_rows_, config_.hidden});
  sampling_ = {.logits = stream.allocate(DType::F32, {batch, sample_.spec().vocabulary}),
               .seeds = stream.allocate<uint64_t>(batch),
               .temperature = stream.allocate<float>(batch),
               .top_k = stream.allocate<int>(batch),
               .top_p = stream.allocate<float>(batch),
               .tokens = top(tokens_, batch)};
  set_sampling({});

  // A pass over no tokens makes every plan before any runs, so that they compile in parallel.
  stream.fill(lengths_, 0);
  stream.fill(starts_, 0);
  run_layers(0, 1);
  run_head(top(logits(), 0));
}

Decoder::LayerState Decoder::allocate_state(const LayerConfig& layer, int64_t pages) const {
  LayerState state;
  const auto pool = [&](int64_t dim) {
    return stream_.allocate(weights_.dtype, {pages, kPageSize, layer.kv_heads, dim});
  };
  if (layer.shares_cache) {
    size_t source = states_.size() - 1;
    while (config_.layers[source].window != layer.window) --source;
    state.keys = states_[source].keys;
    state.values = states_[source].values;
  } else if (layer.mixing == Mixing::Attention) {
    state.keys = pool(layer.head_dim);
    state.values = pool(layer.value_dim);
  } else if (layer.mixing == Mixing::Latent) {
    const int64_t width = config_.latent.latent_dim + config_.latent.rotary_dim;
    state.keys = stream_.allocate(weights_.dtype, {pages, kPageSize, width});
  } else if (layer.mixing == Mixing::Recurrent) {
    allocate_recurrent_state(state);
  }
  if (const auto& indexer = config_.indexer; indexer && layer.indexes) {
    state.index_keys = stream_.allocate(DType::E4M3, {pages, kPageSize, indexer->head_dim});
    state.index_scales = stream_.allocate(DType::F32, {pages, kPageSize});
  }
  return state;
}

void Decoder::precompile(const sluice::DeviceProperties& gpu) const {
  std::vector<std::future<void>> jobs;
  const auto add = [&]<class Plan>(const Plan& plan) {
    jobs.push_back(std::async(std::launch::async, Plan::precompile, plan.spec(), gpu));
  };
  add(advance_);
  add(sample_);
  std::ranges::for_each(embeddings_, add);
  std::ranges::for_each(linears_, add);
  std::ranges::for_each(norms_, add);
  std::ranges::for_each(cache_writes_, add);
  std::ranges::for_each(attentions_, add);
  std::ranges::for_each(latent_writes_, add);
  std::ranges::for_each(head_linears_, add);
  std::ranges::for_each(latent_attentions_, add);
  std::ranges::for_each(indexer_writes_, add);
  std::ranges::for_each(indexer_scores_, add);
  std::ranges::for_each(top_ks_, add);
  std::ranges::for_each(recurrences_, add);
  std::ranges::for_each(routings_, add);
  std::ranges::for_each(selects_, add);
  std::ranges::for_each(mixtures_, add);
  for (std::future<void>& job : jobs) job.get();
}

void Decoder::set_sampling(const Sampling& sampling) {
  stream_.copy_blocking(sampling_.seeds, sluice::host_view(counting(limits_.batch, sampling.seed)));
  stream_.fill(sampling_.temperature, sampling.temperature);
  stream_.fill(sampling_.top_k, sampling.top_k);
  stream_.fill(sampling_.top_p, sampling.top_p);
}

void Decoder::step() {
  read_tokens();
  run_head(logits());
  sample_.execute(stream_, sampling_);
}

void Decoder::read_tokens(const TensorView& rejected) {
  run_layers(limits_.batch * limits_.step, limits_.step, rejected);
}

void Decoder::run_layers(int64_t rows, int64_t longest_query, const TensorView& rejected) {
  advance_.execute(stream_, {.query_starts = starts_,
                             .page_table = page_table_,
                             .lengths = lengths_,
                             .positions = top(positions_, rows),
                             .slots = top(slots_, rows),
                             .rejected = rejected});
  const TensorView hidden = top(hidden_, rows);
  embeddings_.get(stream_, {.format = weights_.embedding.format, .output = weights_.dtype})
      .execute(stream_, {.table = weights_.embedding, .ids = top(tokens_, rows), .output = hidden});
  const auto& per_layer = weights_.per_layer;
  if (per_layer) embed_per_layer(*per_layer, hidden);
  for (size_t index = 0; index < weights_.layers.size(); ++index) {
    const Layer& layer = weights_.layers[index];
    if (const auto& mixer = layer.mixer) {
      const Mixing mixing = config_.layers[index].mixing;
      const auto run = mixing == Mixing::Attention ? &Decoder::run_attention
                       : mixing == Mixing::Latent  ? &Decoder::run_latent_attention
                                                   : &Decoder::run_recurrence;
      const TensorView mixed = (this->*run)(index, *mixer, hidden, longest_query);
      add_linear(mixer->output, mixed, hidden, mixer->post_norm);
    }
    // The last sum of a layer takes its scalar.
    if (layer.feed_forward)
      run_feed_forward(index, *layer.feed_forward, hidden, per_layer ? 1 : layer.scalar);
    if (per_layer && layer.own_input)
      add_per_layer_input(index, *per_layer, *layer.own_input, hidden);
  }
}

void Decoder::run_head(const TensorView& logits) {
  project(weights_.head, weights_.final_norm, top(hidden_, logits.shape[0]), logits);
}

TensorView Decoder::heads_of(const TensorView& rows, int64_t first_column, int64_t count,
                             int64_t dim) {
  TensorView view = rows.slice(1, first_column, first_column + count * dim);
  view.shape = {rows.shape[0], count, dim};
  view.strides = {rows.strides[0], dim, 1};
  return view;
}

TensorView Decoder::scratch(const std::string& name, DType dtype, int64_t rows, int64_t columns) {
  TensorView& buffer = scratch_[{name, columns}];
  if (!buffer.is_set()) buffer = stream_.allocate(dtype, {max_rows_, columns});
  return top(buffer, rows);
}

}  // namespace decoder
