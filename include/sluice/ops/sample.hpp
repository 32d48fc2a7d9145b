#pragma once

#include "sluice/ops/plan.hpp"

namespace sluice {

struct SampleSpec {
  int64_t vocabulary = 0;      ///< At most 2^22.
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;
  /// Up to 65,535. The operands after `tokens` need it, since it sizes their workspace.
  int64_t max_rows = 0;
  /// Log-probabilities are of the distribution that is drawn from, and not of the logits as given.
  bool processed_logprobs = false;

  bool operator==(const SampleSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct SampleOperands {
  TensorView logits{};
  TensorView seeds{};
  TensorView temperature{};
  TensorView top_k{};
  TensorView top_p{};
  TensorView tokens{};
  TensorView min_p{};
  TensorView repetition_penalty{};
  TensorView frequency_penalty{};
  TensorView presence_penalty{};
  TensorView token_counts{};
  TensorView count_slots{};
  TensorView bias_tokens{};
  TensorView bias_values{};
  TensorView token_mask{};
  TensorView logprobs{};
  TensorView top_tokens{};
  TensorView top_logprobs{};
  TensorView probabilities{};
};

/// Draws a token for each row. The steps are vLLM's: mask, bias, repetition, frequency and presence
/// penalties, temperature, min-p, top-k, top-p. A greedy row stops before the temperature, and
/// takes its first largest logit. A draw depends on nothing but its own row and seed.
///
/// Faults. NoDistribution: nothing is left of a row, which took token 0; or a parameter has no
/// meaning. RowIndex: a bias was skipped. StateSlot, SlotConflict: that row went without counts.
class SamplePlan : public Plan<SampleSpec, SampleOperands> {
 public:
  using Plan::Plan;
};

struct RejectionSampleSpec {
  int64_t vocabulary = 0;      ///< At most 2^22.
  int64_t max_sequences = 0;   ///< At most 65,535.
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// Log-probabilities are of the distribution that is drawn from, and not of the logits as given.
  bool processed_logprobs = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const RejectionSampleSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct RejectionSampleOperands {
  TensorView logits{};
  TensorView draft_tokens{};
  TensorView draft_parents{};
  TensorView draft_probabilities{};
  TensorView seeds{};
  TensorView temperature{};
  TensorView top_k{};
  TensorView top_p{};
  TensorView tokens{};
  TensorView min_p{};
  TensorView repetition_penalty{};
  TensorView frequency_penalty{};
  TensorView presence_penalty{};
  TensorView token_counts{};
  TensorView count_slots{};
  TensorView bias_tokens{};
  TensorView bias_values{};
  TensorView token_mask{};
  TensorView logprobs{};
  TensorView top_tokens{};
  TensorView top_logprobs{};
  TensorView rejected{};
  TensorView path{};
  TensorView last_tokens{};
};

/// Verifies a chain or a tree of drafts for each sequence, as speculative decoding does. It gives
/// those that it accepts and one token more, distributed as if a SamplePlan had drawn them in turn.
///
/// Faults. Those of SamplePlan. A draft is skipped if its token or parent is out of range, which is
/// RowIndex, or if its own probability is not positive, which is NoDistribution.
class RejectionSamplePlan : public Plan<RejectionSampleSpec, RejectionSampleOperands> {
 public:
  using Plan::Plan;
};

struct LogprobsSpec {
  int64_t vocabulary = 0;      ///< At most 2^22.
  DType logits = DType::BF16;  ///< bf16, f16 or f32.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const LogprobsSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct LogprobsOperands {
  TensorView logits{};
  TensorView tokens{};
  TensorView logprobs{};
  TensorView top_tokens{};
  TensorView top_logprobs{};
};

/// The log-softmax of each row at a given token, as for a prompt, and its likeliest tokens.
///
/// Faults. RowIndex: a token is out of range. NoDistribution: a row has only NaN and -infinity.
/// Either gives -infinity.
class LogprobsPlan : public Plan<LogprobsSpec, LogprobsOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
