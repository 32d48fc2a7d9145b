// Reads a gated delta net, KDA or Mamba2.

#include "reader.hpp"

namespace decoder {
namespace {

using sluice::TensorView;

/// Projections of the hidden rows, each with its width.
std::vector<Linear> read_inputs(Reader& reader,
                                const std::vector<std::pair<std::string, int64_t>>& inputs) {
  Names names;
  for (const auto& [name, rows] : inputs) reader.require_rows(names.emplace_back(name), rows);
  return reader.linears_by_format(names);
}

Mixer read_delta_net(Reader& reader, const std::string& own, const TensorView& norm) {
  const sluice::RecurrentSpec& spec = reader.config().recurrent.spec;
  LinearAttention weights;
  weights.inputs = read_inputs(reader, {{own + "in_proj_qkv", spec.channels()},
                                        {own + "in_proj_z", spec.heads * spec.value_dim},
                                        {own + "in_proj_a", spec.heads},
                                        {own + "in_proj_b", spec.heads}});
  weights.conv_weight = reader.floats({own + "conv1d.weight"}, {spec.channels(), spec.conv_width});
  weights.a_log = reader.floats({own + "A_log"}, {spec.heads});
  weights.dt_bias = reader.floats({own + "dt_bias"}, {spec.heads});
  weights.norm = reader.floats({own + "norm.weight"}, {spec.value_dim});
  return {norm, weights, reader.linear({own + "out_proj"})};
}

Mixer read_kda(Reader& reader, const std::string& own, const TensorView& norm) {
  const sluice::RecurrentSpec& spec = reader.config().recurrent.spec;
  const int64_t rank = spec.key_dim;
  const int64_t width = spec.heads * spec.key_dim;
  // transformers groups and joins what the model's makers store apart.
  const std::string decay = reader.has(own + "forget_gate.") ? own + "forget_gate." : own;
  Names convolutions{own + "conv1d.weight"};
  if (!reader.has(convolutions[0]))
    convolutions = {own + "q_conv1d.weight", own + "k_conv1d.weight", own + "v_conv1d.weight"};
  reader.require_rows(decay + "f_b_proj", width, rank);
  reader.require_rows(own + "g_b_proj", width, rank);
  LinearAttention weights;
  weights.inputs = read_inputs(reader, {{own + "q_proj", width},
                                        {own + "k_proj", width},
                                        {own + "v_proj", width},
                                        {own + "g_a_proj", rank},
                                        {decay + "f_a_proj", rank},
                                        {own + "b_proj", spec.heads}});
  weights.decay_up = reader.linear({decay + "f_b_proj"});
  weights.gate_up = reader.linear({own + "g_b_proj"});
  weights.conv_weight = reader.floats(convolutions, {spec.channels(), spec.conv_width});
  weights.a_log = reader.floats({decay + "A_log"}, {spec.heads});
  weights.dt_bias = reader.floats({decay + "dt_bias"}, {width});
  weights.norm = reader.floats({own + "o_norm.weight"}, {spec.value_dim});
  return {norm, weights, reader.linear({own + "o_proj"})};
}

Mixer read_mamba2(Reader& reader, const std::string& own, const TensorView& norm) {
  const RecurrentConfig& config = reader.config().recurrent;
  const sluice::RecurrentSpec& spec = config.spec;
  const int64_t width = spec.heads * spec.value_dim;
  reader.require_rows(own + "in_proj", width + spec.channels() + spec.heads);
  LinearAttention weights;
  weights.inputs = {reader.linear({own + "in_proj"}, config.projection_bias)};
  weights.conv_weight = reader.floats({own + "conv1d.weight"}, {spec.channels(), spec.conv_width});
  weights.a_log = reader.floats({own + "A_log"}, {spec.heads});
  weights.dt_bias = reader.floats({own + "dt_bias"}, {spec.heads});
  weights.skip = reader.floats({own + "D"}, {spec.heads});
  weights.norm = reader.floats({own + "norm.weight"}, {width});
  if (config.conv_bias) weights.conv_bias = reader.floats({own + "conv1d.bias"}, {spec.channels()});
  return {norm, weights, reader.linear({own + "out_proj"}, config.projection_bias)};
}

}  // namespace

Mixer read_recurrent_mixer(Reader& reader, const std::string& layer, const TensorView& norm) {
  const sluice::Recurrence rule = reader.config().recurrent.spec.rule;
  if (rule == sluice::Recurrence::Kda) return read_kda(reader, layer + "self_attn.", norm);
  if (rule == sluice::Recurrence::Mamba2) return read_mamba2(reader, layer + "mixer.", norm);
  return read_delta_net(reader, layer + "linear_attn.", norm);
}

}  // namespace decoder
