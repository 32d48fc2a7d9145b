// A gated delta net, KDA or Mamba2, with its input projections.

#include "decoder.hpp"

namespace decoder {

using sluice::TensorView;

void Decoder::allocate_recurrent_state(LayerState& state) const {
  const sluice::RecurrentSpec& spec = config_.recurrent.spec;
  state.recurrent =
      stream_.allocate(spec.state, {limits_.batch, spec.heads, spec.value_dim, spec.key_dim});
  state.convolution =
      stream_.allocate(weights_.dtype, {limits_.batch, spec.conv_width - 1, spec.channels()});
}

TensorView Decoder::project_side_by_side(const std::vector<Linear>& linears, const TensorView& norm,
                                         const TensorView& hidden) {
  int64_t width = 0;
  for (const Linear& linear : linears) width += linear.weight.spec().n;
  // Padding keeps each row on a 16-byte boundary.
  TensorView all = scratch("projections", hidden.dtype, hidden.shape[0], (width + 7) / 8 * 8);
  const TensorView normalized = linears.size() > 1 ? rows_like("normalized", hidden) : TensorView{};
  int64_t first = 0;
  for (const Linear& linear : linears) {
    const TensorView output = all.slice(1, first, first + linear.weight.spec().n);
    if (first == 0) {
      project(linear, norm, hidden, output, normalized);
    } else {
      multiply(linear, normalized, output);
    }
    first += output.shape[1];
  }
  return all;
}

TensorView Decoder::run_recurrence(size_t layer, const Mixer& mixer, const TensorView& hidden,
                                   int64_t longest_query) {
  const auto& weights = std::get<LinearAttention>(mixer.core);
  sluice::RecurrentSpec spec = config_.recurrent.spec;
  spec.max_tokens = max_rows_;
  spec.max_batch = limits_.batch;
  spec.dtype = hidden.dtype;
  const sluice::RecurrentPlan& plan = recurrences_.get(stream_, spec);
  const int64_t rows = hidden.shape[0];
  const int64_t width = spec.heads * spec.value_dim;
  const TensorView mixed = scratch("mixed", hidden.dtype, rows, width);
  sluice::RecurrentOperands operands{.a_log = weights.a_log,
                                     .dt_bias = weights.dt_bias,
                                     .skip = weights.skip,
                                     .conv_weight = weights.conv_weight,
                                     .conv_bias = weights.conv_bias,
                                     .norm_weight = weights.norm,
                                     .state = states_[layer].recurrent,
                                     .conv_state = states_[layer].convolution,
                                     .output = mixed,
                                     .slots = state_slots_,
                                     .query_starts = starts_,
                                     .min_step = config_.recurrent.min_step,
                                     .max_step = config_.recurrent.max_step,
                                     .epsilon = config_.epsilon,
                                     .max_query_length = longest_query};

  const TensorView projections = project_side_by_side(weights.inputs, mixer.norm, hidden);
  int64_t taken = 0;
  const auto next = [&](int64_t columns) {
    taken += columns;
    return projections.slice(1, taken - columns, taken);
  };
  // A projection of low rank has a second factor still to pass.
  const auto next_through = [&](const std::optional<Linear>& up, const char* name,
                                int64_t columns) {
    if (!up) return next(columns);
    TensorView output = scratch(name, hidden.dtype, rows, up->weight.spec().n);
    multiply(*up, next(up->weight.spec().k), output);
    return output;
  };
  if (spec.rule == sluice::Recurrence::Mamba2) {
    operands.gate = next(width);
    operands.input = next(spec.channels());
    operands.decay = next(spec.heads);
  } else {
    operands.input = next(spec.channels());
    operands.gate = next_through(weights.gate_up, "gate", width);
    operands.decay = next_through(weights.decay_up, "decay", spec.heads);
    operands.beta = next(spec.heads);
  }
  plan.execute(stream_, operands);
  return operands.output;
}

}  // namespace decoder
