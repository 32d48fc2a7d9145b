#include "ops/recurrent/operands.hpp"

#include <cmath>

namespace sluice::recurrent {

device::recurrent::Arguments arguments_of(const RecurrentSpec& spec, const RecurrentOperands& o,
                                          device::FaultRecord* faults) {
  const bool is_delta = spec.rule != Recurrence::Mamba2;
  const auto keys = static_cast<int>(spec.key_heads * spec.key_dim);
  const auto values = static_cast<int>(spec.heads * spec.value_dim);
  return {
      .batch = batch_of(o, faults, o.max_query_length),
      .conv = conv_of(o.conv_weight, o.conv_bias, o.conv_state),
      .gates = {floats_of(o.decay), floats_of(o.beta), floats_of(o.a_log), floats_of(o.dt_bias),
                o.beta_scale, o.decay_bound.value_or(0), o.min_step, o.max_step.value_or(INFINITY)},
      .input = rows_of(o.input),
      .first_query = is_delta ? 0 : values + keys,
      .first_key = is_delta ? keys : values,
      .first_value = is_delta ? 2 * keys : 0,
      .heads = static_cast<int>(spec.heads),
      .scale = o.scale.value_or(is_delta ? 1 / std::sqrt(static_cast<float>(spec.key_dim)) : 1),
      .epsilon = o.epsilon,
      .skip = floats_of(o.skip),
      .norm_weight = floats_of(o.norm_weight),
      .gate = rows_of(o.gate),
      .output = rows_of(o.output),
      .state = o.state.data,
      .slot_stride = o.state.strides[0],
      .head_stride = o.state.strides[1],
      .row_stride = o.state.strides[2]};
}

}  // namespace sluice::recurrent
