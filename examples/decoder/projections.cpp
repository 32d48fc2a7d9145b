// The GEMMs, norms and sums over ranks that all kinds of layer are made of.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

void Decoder::project(const Linear& linear, const TensorView& norm, const TensorView& input,
                      const TensorView& output, const TensorView& normalized,
                      std::optional<float> epsilon) {
  if (!norm.is_set()) return multiply(linear, input, output);
  run_linear(linear, {.input = input,
                      .output = output,
                      .norm_weight = norm,
                      .normalized = normalized,
                      .norm_epsilon = epsilon.value_or(config_.epsilon),
                      .norm_offset = config_.norm_offset});
}

void Decoder::multiply(const Linear& linear, const TensorView& input, const TensorView& output) {
  run_linear(linear, {.input = input, .output = output});
  if (linear.is_partial) sum_over_ranks(output);
}

void Decoder::add_linear(const Linear& linear, const TensorView& input, const TensorView& hidden,
                         const TensorView& post_norm, float scale) {
  if (!post_norm.is_set()) {
    const TensorView residual = linear.is_partial ? on_first_rank(hidden) : hidden;
    run_linear(linear, {.input = input, .residual = residual, .output = hidden});
    if (linear.is_partial) sum_over_ranks(hidden);
    return;
  }
  const TensorView branch = rows_like("branch", hidden);
  multiply(linear, input, branch);
  add_normalized(post_norm, branch, hidden, scale);
}

void Decoder::run_linear(const Linear& linear, sluice::LinearOperands operands) {
  operands.weight = linear.weight;
  operands.bias = linear.bias;
  operands.alpha = linear.alpha;
  linears_
      .get(stream_, {.weight = linear.weight.spec(),
                     .max_rows = max_rows_,
                     .output = operands.output.dtype,
                     .gate = linear.gate,
                     .normalizes = operands.norm_weight.is_set(),
                     .soft_cap = linear.soft_cap,
                     .batch_invariant = limits_.batch_invariant})
      .execute(stream_, operands);
}

void Decoder::sum_over_ranks(const TensorView& rows) const {
  if (ranks_ && rows.shape[0] > 0) ranks_->all_reduce(stream_, rows, rows);
}

TensorView Decoder::on_first_rank(const TensorView& rows) const {
  return !ranks_ || ranks_->rank() == 0 ? rows : TensorView{};
}

void Decoder::normalize(const TensorView& norm, const TensorView& input, const TensorView& output) {
  norms_.get(stream_, {.k = config_.hidden, .max_rows = max_rows_, .dtype = input.dtype})
      .execute(stream_, {.input = input,
                         .weight = norm,
                         .output = output,
                         .epsilon = config_.epsilon,
                         .weight_offset = config_.norm_offset});
}

void Decoder::add_normalized(const TensorView& norm, const TensorView& input, const TensorView& sum,
                             float scale) {
  norms_
      .get(stream_,
           {.k = config_.hidden, .max_rows = max_rows_, .dtype = input.dtype, .sandwich = true})
      .execute(stream_, {.input = input,
                         .residual = sum,
                         .sum = sum,
                         .epsilon = config_.epsilon,
                         .weight_offset = config_.norm_offset,
                         .input_weight = norm,
                         .sum_scale = scale});
}

}  // namespace decoder
