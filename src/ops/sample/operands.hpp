#pragma once

// What the sampling plans share: rows of their operand tables, checks, and the kernels' arguments.

#include "core/sizes.hpp"
#include "ops/sample/kernels/options.cuh"
#include "plan/operand_table.hpp"
#include "runtime/vectors.hpp"

namespace sluice::sampling {

constexpr int64_t kMostRows = 65535;

void check_logits(int64_t vocabulary, DType logits);

/// `batch` is the first axis, of which a call has up to `most`.
Symbols symbols_for(int64_t vocabulary, DType logits, std::string_view batch, int64_t most);

/// How a plan spells the shapes of the options.
struct OptionForms {
  std::string batch;      ///< The axis of what a sequence has one of.
  std::string positions;  ///< The axes of what a row of logits has one of.
  std::string condition;

  [[nodiscard]] std::string optional(std::string_view type, const std::string& axes) const {
    return concat(type, "[", axes, "]", condition, " | none");
  }
};

template <class Operands>
void add_rule_rows(OperandTable& table, const Operands& o, const std::string& batch) {
  const auto form = [&](const char* type) { return OptionForms{}.optional(type, batch); };
  table.insert(
      table.end(),
      {writes("seeds", o.seeds, form("u64 or i64").c_str(),
              "Each row's generator, which starts from any number and moves on with every token. "
              "Left out, every row is greedy, and the next three and min_p are left out too."),
       reads("temperature", o.temperature, form("f32").c_str(),
             "By default 1. A row is greedy unless it is positive."),
       reads("top_k", o.top_k, form("index").c_str(),
             "Keeps the tokens that fewer than so many exceed. 0 or less keeps all, and 1 is "
             "greedy."),
       reads("top_p", o.top_p, form("f32").c_str(),
             "Of those, keeps the tokens that less than this share of their probability exceeds. "
             "1 keeps all, and a row is greedy unless it is positive.")});
}

template <class Operands>
void add_top_rows(OperandTable& table, const Operands& o, const OptionForms& forms) {
  const std::string axes = forms.positions + ", top";
  table.insert(table.end(),
               {writes("top_tokens", o.top_tokens, forms.optional("index", axes).c_str(),
                       "The likeliest tokens, up to 20, with the lower id first in a tie. -1 where "
                       "no more are possible.")
                    .reads_i64(),
                writes("top_logprobs", o.top_logprobs, forms.optional("f32", axes).c_str(),
                       "Theirs, or -infinity. Given with top_tokens.")});
}

template <class Operands>
void add_option_rows(OperandTable& table, const Operands& o, const OptionForms& forms) {
  const std::string number = forms.optional("f32", forms.batch);
  const std::string biases = forms.batch + ", biases";
  table.insert(
      table.end(),
      {reads("min_p", o.min_p, number.c_str(),
             "Before top_k, keeps the tokens with at least this share of the largest probability."),
       reads("repetition_penalty", o.repetition_penalty, number.c_str(),
             "Where a token's count is not 0, divides a positive logit and multiplies any other. "
             "Positive, and by default 1."),
       reads("frequency_penalty", o.frequency_penalty, number.c_str(),
             "Where a token's count is positive, is taken off its logit so many times."),
       reads("presence_penalty", o.presence_penalty, number.c_str(),
             "Where a token's count is positive, is taken off its logit once."),
       writes("token_counts", o.token_counts, forms.optional("i32", "slots, vocabulary").c_str(),
              "How often each token was generated, or -1 if it is only in the prompt. The call "
              "counts its own tokens in. Penalties need it."),
       reads("count_slots", o.count_slots, forms.optional("index", forms.batch).c_str(),
             "Each one's own row of token_counts, or -1 for none. By default they are in order.")
           .reads_i64(),
       reads("bias_tokens", o.bias_tokens, forms.optional("index", biases).c_str(),
             "Up to 1,024 tokens, or -1 as padding.")
           .reads_i64(),
       reads("bias_values", o.bias_values, forms.optional("f32", biases).c_str(),
             "Added to those tokens' logits. Given with bias_tokens."),
       reads("token_mask", o.token_mask,
             forms.optional("i32 or u32", forms.positions + ", words").c_str(),
             "Token t is allowed if bit t % 32 of word t / 32 is set, as in xgrammar and "
             "llguidance. words is vocabulary / 32, rounded up."),
       writes("logprobs", o.logprobs, forms.optional("f32", forms.positions).c_str(),
              "The natural logarithm of each token's probability.")});
  add_top_rows(table, o, forms);
}

/// Throws if `needed` is left out though `other` is given.
void require_with(const char* name, const TensorView& needed, const char* other_name,
                  const TensorView& other);

template <class Operands>
void check_top(const Operands& o) {
  require_with("top_tokens", o.top_tokens, "top_logprobs", o.top_logprobs);
  require_with("top_logprobs", o.top_logprobs, "top_tokens", o.top_tokens);
}

template <class Operands>
void check_options(const Operands& o) {
  const int64_t batch = o.logits.shape[0];
  require(o.seeds.is_set() ||
              !(o.temperature.is_set() || o.top_k.is_set() || o.top_p.is_set() || o.min_p.is_set()),
          "seeds: expected u64 or i64[", batch, "], got none");
  require_with("token_counts", o.token_counts, "repetition_penalty", o.repetition_penalty);
  require_with("token_counts", o.token_counts, "frequency_penalty", o.frequency_penalty);
  require_with("token_counts", o.token_counts, "presence_penalty", o.presence_penalty);
  require_with("token_counts", o.token_counts, "count_slots", o.count_slots);
  require(!o.token_counts.is_set() || o.count_slots.is_set() || o.token_counts.shape[0] >= batch,
          "token_counts: expected at least ", batch, " slots without count_slots, got ",
          o.token_counts);
  require_with("bias_tokens", o.bias_tokens, "bias_values", o.bias_values);
  require_with("bias_values", o.bias_values, "bias_tokens", o.bias_tokens);
  check_top(o);
}

device::Strided strided(const TensorView& view);

/// The length of the last axis, or 0 if the operand is left out.
int width_of(const TensorView& view);

/// Floats between rows of the workspace, which take whole fragments.
inline int64_t edited_stride(int64_t vocabulary) { return round_up(vocabulary, 32); }

template <class Operands>
device::SampleArguments plain_arguments(const Operands& o, device::FaultRecord* faults) {
  return {.logits = static_cast<const uint8_t*>(o.logits.data),
          .seeds = static_cast<uint64_t*>(o.seeds.data),
          .temperature = static_cast<const float*>(o.temperature.data),
          .top_k = static_cast<const int*>(o.top_k.data),
          .top_p = static_cast<const float*>(o.top_p.data),
          .tokens = static_cast<int*>(o.tokens.data),
          .status = faults,
          .pitch = pitch_of(o.logits, 0),
          .vocabulary = width_of(o.logits)};
}

/// Those that all three plans have.
template <class Operands>
device::DrawArguments score_arguments(const Operands& o, device::FaultRecord* faults) {
  device::DrawArguments arguments{};
  arguments.plain.status = faults;
  arguments.plain.vocabulary = width_of(o.logits);
  arguments.logits = strided(o.logits);
  arguments.tokens = strided(o.tokens);
  arguments.logprobs = strided(o.logprobs);
  arguments.top_tokens = strided(o.top_tokens);
  arguments.top_logprobs = strided(o.top_logprobs);
  arguments.sequences = static_cast<int>(o.logits.shape[0]);
  arguments.top = width_of(o.top_tokens);
  return arguments;
}

template <class Spec, class Operands>
device::DrawArguments draw_arguments(const Spec& spec, const Operands& o,
                                     device::FaultRecord* faults, float* edited) {
  device::DrawArguments arguments = score_arguments(o, faults);
  arguments.plain = plain_arguments(o, faults);
  arguments.min_p = static_cast<const float*>(o.min_p.data);
  arguments.repetition_penalty = static_cast<const float*>(o.repetition_penalty.data);
  arguments.frequency_penalty = static_cast<const float*>(o.frequency_penalty.data);
  arguments.presence_penalty = static_cast<const float*>(o.presence_penalty.data);
  arguments.token_counts = strided(o.token_counts);
  arguments.count_slots = strided(o.count_slots);
  arguments.bias_tokens = strided(o.bias_tokens);
  arguments.bias_values = strided(o.bias_values);
  arguments.token_mask = strided(o.token_mask);
  arguments.edited = edited;
  arguments.edited_stride = static_cast<int>(edited_stride(spec.vocabulary));
  arguments.slots = o.token_counts.is_set() ? static_cast<int>(o.token_counts.shape[0]) : 0;
  arguments.biases = width_of(o.bias_tokens);
  arguments.processed_logprobs = spec.processed_logprobs;
  return arguments;
}

}  // namespace sluice::sampling
