#include "speculation.hpp"

#include <numeric>

namespace decoder {
namespace {

using sluice::DType;

Decoder load_for_speculation(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
                             Limits limits, int64_t drafts, int64_t step) {
  const Config config = parse_config(checkpoint.config_text());
  if (config.has_recurrent_layers()) {
    throw std::runtime_error(
        "--draft: expected two models with no recurrent layers, whose states cannot give rejected "
        "tokens back, got one that has them");
  }
  // A sequence's last step may overshoot, and one more is enqueued before the host sees that.
  limits.context += 2 * (drafts + 1);
  limits.step = step;
  limits.batch_invariant = true;
  return {stream, config, load_weights(stream, checkpoint, config), limits};
}

/// Models with one tokenizer may still pad their tables to different round sizes.
int64_t shared_vocabulary(int64_t target, int64_t draft) {
  const auto [fewer, more] = std::minmax(target, draft);
  if (fewer == more || (more % 64 == 0 && more - fewer < 512)) return fewer;
  throw std::runtime_error("--draft: expected the target's vocabulary of " +
                           std::to_string(target) + " tokens, give or take padding, got " +
                           std::to_string(draft));
}

}  // namespace

Speculator::Speculator(const sluice::Stream& stream, const sluice::Checkpoint& target,
                       const sluice::Checkpoint& draft, const Limits& limits, int64_t drafts)
    : stream_(stream),
      batch_(limits.batch),
      drafts_(drafts),
      draft_(load_for_speculation(stream, draft, limits, drafts, 1)),
      target_(load_for_speculation(stream, target, limits, drafts, drafts + 1)),
      vocabulary_(target_.logits().shape[1]),
      shared_vocabulary_(shared_vocabulary(vocabulary_, draft_.logits().shape[1])),
      select_(stream, {.dtype = DType::I32}),
      sample_(stream, {.vocabulary = shared_vocabulary_, .logits = DType::F32, .max_rows = batch_}),
      verify_(stream, {.vocabulary = vocabulary_, .max_sequences = batch_, .logits = DType::F32}),
      draft_ids_(stream.allocate<int>(vocabulary_)),
      logits_(stream.allocate(DType::F32, {batch_ * (drafts + 1), vocabulary_})),
      probabilities_(stream.allocate(DType::F32, {batch_, drafts * vocabulary_})),
      tokens_(stream.allocate(DType::I32, {batch_, drafts + 1})),
      latest_(stream.allocate<int>(batch_)),
      rejected_(stream.allocate<int>(batch_)) {
  // Tokens that only the target has are never drafted, and the draft model reads them as token 0.
  stream.fill(probabilities_, 0);
  Tokens ids(vocabulary_);
  std::iota(ids.begin(), ids.begin() + shared_vocabulary_, 0);
  stream.copy_blocking(draft_ids_, sluice::host_view(ids));
}

void Speculator::set_sampling(Sampling sampling) {
  target_.set_sampling(sampling);
  // Rejection sampling needs drafts that are independent of it.
  sampling.seed += uint64_t{1} << 63;
  draft_.set_sampling(sampling);
}

void Speculator::prefill(std::vector<Tokens> prompts) {
  target_.resume(prompts);
  Tokens latest;
  for (Tokens& prompt : prompts) {
    latest.push_back(prompt.back());
    std::ranges::replace_if(
        prompt, [&](int token) { return token >= shared_vocabulary_; }, 0);
  }
  draft_.resume(prompts);
  stream_.copy_blocking(latest_, sluice::host_view(latest));
  stream_.fill(rejected_, 0);
}

void Speculator::step() {
  // The target reads each sequence's latest token, and then its drafts.
  const View chains = target_.tokens().reshape(tokens_.shape);
  stream_.copy(chains.slice(1, 0, 1), latest_.reshape({batch_, 1}));
  select_.execute(stream_, {.input = draft_ids_, .indices = latest_, .output = draft_.tokens()});
  // So does the draft model, its last draft included. Both then take back the same number.
  draft_.read_tokens(rejected_);
  for (int64_t index = 0; index < drafts_; ++index) {
    draw_draft(index);
    stream_.copy(chains.slice(1, index + 1, index + 2), draft_.tokens().reshape({batch_, 1}));
    draft_.read_tokens();
  }

  target_.read_tokens(rejected_);
  target_.run_head(logits_);
  const sluice::SampleOperands& sampling = target_.sampling();
  const sluice::TensorView probabilities = probabilities_.reshape({batch_, drafts_, vocabulary_});
  const sluice::RejectionSampleOperands operands{
      .logits = logits_.reshape({batch_, drafts_ + 1, vocabulary_}),
      .draft_tokens = chains.slice(1, 1, drafts_ + 1),
      .draft_probabilities = probabilities,
      .seeds = sampling.seeds,
      .temperature = sampling.temperature,
      .top_k = sampling.top_k,
      .top_p = sampling.top_p,
      .tokens = tokens_,
      .rejected = rejected_,
      .last_tokens = latest_};
  verify_.execute(stream_, operands);
}

void Speculator::draw_draft(int64_t index) {
  draft_.run_head(draft_.logits());
  sluice::SampleOperands operands = draft_.sampling();
  operands.logits = operands.logits.slice(1, 0, shared_vocabulary_);
  operands.probabilities =
      probabilities_.slice(1, index * vocabulary_, index * vocabulary_ + shared_vocabulary_);
  sample_.execute(stream_, operands);
}

void Speculator::take_back_step(int64_t sequence) {
  stream_.fill(rejected_.slice(0, sequence, sequence + 1), static_cast<double>(drafts_ + 1));
}

}  // namespace decoder
