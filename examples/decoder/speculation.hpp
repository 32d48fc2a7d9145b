#pragma once

#include "decoder.hpp"

namespace decoder {

/// Speculative decoding: a small model drafts a chain of tokens, and the target verifies them all
/// in one pass. Both are batch-invariant, so greedy tokens are exactly those of such a target
/// alone.
class Speculator {
 public:
  /// The limits are those that the target would have alone.
  Speculator(const sluice::Stream& stream, const sluice::Checkpoint& target,
             const sluice::Checkpoint& draft, const Limits& limits, int64_t drafts);

  // As in Decoder.
  void set_sampling(Sampling sampling);
  void prefill(std::vector<Tokens> prompts);

  /// Enqueues drafting, verifying and accepting. Capture it once, and replay it.
  void step();

  /// Makes the next step overwrite all of the last one. A sequence that has ended thus stays within
  /// its context while the others catch up.
  void take_back_step(int64_t sequence);

  /// i32 [batch, drafts + 1]: a step's accepted drafts, one token more, and then -1.
  [[nodiscard]] const sluice::TensorView& tokens() const { return tokens_; }

 private:
  using View = sluice::TensorView;

  void draw_draft(int64_t index);

  sluice::Stream stream_;
  int64_t batch_;
  int64_t drafts_;
  Decoder draft_;
  Decoder target_;
  int64_t vocabulary_;         ///< The target's.
  int64_t shared_vocabulary_;  ///< The tokens that both models have.

  sluice::SelectRowsPlan select_;
  sluice::SamplePlan sample_;
  sluice::RejectionSamplePlan verify_;

  View draft_ids_;  ///< For each of the target's tokens, the one that the draft model reads.
  View logits_, probabilities_;
  View tokens_, latest_, rejected_;
};

}  // namespace decoder
