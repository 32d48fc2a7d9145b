#include "ops/recurrent/reference.hpp"

#include <cmath>
#include <deque>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/recurrent/operands.hpp"

namespace sluice::recurrent {
namespace {

using device::recurrent::kNoSlot;
using device::recurrent::Sequence;
using Row = std::vector<double>;
using Place = std::initializer_list<int64_t>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Of the run along the last axis that these indices of the others pick.
void* address_of(const TensorView& view, Place place) {
  const int64_t offset =
      std::inner_product(place.begin(), place.end(), view.strides.begin(), int64_t{0});
  return static_cast<uint8_t*>(view.data) + byte_size(view.dtype, offset);
}
/// Empty for an operand that was left out.
Row read_row(const TensorView& view, Place place = {}) {
  Row row(view.is_set() ? view.shape[view.rank() - 1] : 0);
  if (view.is_set()) decode(view.dtype, address_of(view, place), row);
  return row;
}
void write_row(const TensorView& view, Place place, std::span<const double> row) {
  encode(view.dtype, row, address_of(view, place));
}

/// Calls `step(token)` and `save(slot)` for each live sequence, on what `start` makes of its
/// initial slot. The rows of the others become zeros.
void run_batch(const Batch& batch, const TensorView& output, const auto& start) {
  for (int index = 0; index < batch.size; ++index) {
    const Sequence sequence = batch[index];
    const int end = sequence.first + sequence.tokens;
    if (!batch.is_live(index, sequence, {}, true)) {
      for (int token = sequence.first; token < end; ++token)
        write_row(output, {token}, Row(output.shape[1]));
      continue;
    }
    auto layer = start(sequence.initial);
    for (int token = sequence.first; token < end; ++token) {
      write_row(output, {token}, layer.step(token));
      const int snapshot = batch.snapshot_slots != nullptr ? batch.snapshot_slots[token] : kNoSlot;
      if (snapshot != kNoSlot && batch.may_snapshot(index, token, {}, true)) layer.save(snapshot);
    }
    layer.save(sequence.slot);
  }
}

/// Of one sequence. With no weight, it passes the input on.
class Convolution {
 public:
  Convolution(CausalConvOperands operands, bool silu, int initial)
      : o_(std::move(operands)), silu_(silu), bias_(read_row(o_.bias)) {
    if (!o_.weight.is_set()) return;
    const int64_t channels = o_.input.shape[1];
    bias_.resize(channels);
    for (int64_t channel = 0; channel < channels; ++channel)
      weights_.push_back(read_row(o_.weight, {channel}));
    for (int64_t age = 0; age < o_.state.shape[1]; ++age)
      window_.push_back(initial == kNoSlot ? Row(channels) : read_row(o_.state, {initial, age}));
  }

  Row step(int token) {
    Row input = read_row(o_.input, {token});
    if (weights_.empty()) return input;
    if (o_.input_gate.is_set()) {
      // Rounded as the state will hold it, so that a cut between calls changes nothing.
      std::ranges::transform(input, read_row(o_.input_gate, {token}), input.begin(),
                             std::multiplies());
      std::vector<uint16_t> rounded(input.size());
      encode(o_.input.dtype, input, rounded.data());
      decode(o_.input.dtype, rounded.data(), input);
    }
    window_.push_back(std::move(input));
    const Row gate = read_row(o_.output_gate, {token});
    Row output = bias_;
    for (size_t channel = 0; channel < output.size(); ++channel) {
      double& sum = output[channel];
      for (size_t age = 0; age < window_.size(); ++age)
        sum += weights_[channel][age] * window_[age][channel];
      sum *= (silu_ ? sigmoid(sum) : 1) * (gate.empty() ? 1 : gate[channel]);
    }
    window_.pop_front();
    return output;
  }

  void save(int slot) const {
    for (int64_t age = 0; age < std::ssize(window_); ++age)
      write_row(o_.state, {slot, age}, window_[age]);
  }

 private:
  CausalConvOperands o_;
  bool silu_;
  Row bias_;
  std::vector<Row> weights_;
  std::deque<Row> window_;
};

/// Of one sequence.
class Layer {
 public:
  Layer(const RecurrentSpec& spec, const RecurrentOperands& o,
        const device::recurrent::Arguments& all, int initial)
      : spec_(spec),
        o_(o),
        all_(all),
        convolution_(
            {.input = o.input, .weight = o.conv_weight, .bias = o.conv_bias, .state = o.conv_state},
            true, initial),
        state_(spec.heads * spec.value_dim, Row(spec.key_dim)) {
    for (int64_t row = 0; initial != kNoSlot && row < std::ssize(state_); ++row)
      state_[row] = read_row(o.state, {initial, row / spec.value_dim, row % spec.value_dim});
  }

  Row step(int token) {
    const Row input = convolution_.step(token);
    const Row decay = read_row(o_.decay, {token}), beta = read_row(o_.beta, {token});
    Row output(state_.size());
    parallel_rows(spec_.heads, spec_.key_dim * spec_.value_dim, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) step_head(head, input, decay, beta, output);
    });
    if (spec_.norm != GatedNorm::Off) normalize(output, read_row(o_.gate, {token}));
    return output;
  }

  void save(int slot) const {
    convolution_.save(slot);
    for (int64_t row = 0; row < std::ssize(state_); ++row)
      write_row(o_.state, {slot, row / spec_.value_dim, row % spec_.value_dim}, state_[row]);
  }

 private:
  [[nodiscard]] double time_step(double x) const {
    const double softplus = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
    return std::clamp<double>(softplus, all_.gates.min_step, all_.gates.max_step);
  }
  [[nodiscard]] double log_decay(int64_t head, int64_t column, double given) const {
    if (spec_.activated) return given;
    const double rate = std::exp(a_log_[head]), x = given + dt_bias_[column];
    return o_.decay_bound ? -*o_.decay_bound * sigmoid(rate * x) : -rate * time_step(x);
  }

  void step_head(int64_t head, const Row& input, const Row& decay, const Row& beta, Row& output) {
    const int64_t size = spec_.key_dim;
    const bool is_delta = spec_.rule != Recurrence::Mamba2;
    const auto unit = [&](int64_t first) {
      const auto begin = input.begin() + first + head / (spec_.heads / spec_.key_heads) * size;
      Row vector(begin, begin + size);
      const double length = std::sqrt(dot(vector, vector) + device::recurrent::kL2Epsilon);
      for (double& value : vector) value /= is_delta ? length : 1;
      return vector;
    };
    const Row query = unit(all_.first_query), key = unit(all_.first_key);
    Row kept(size);
    for (int64_t i = 0; i < size; ++i) {
      const bool is_kda = spec_.rule == Recurrence::Kda;
      const int64_t column = is_kda ? head * size + i : head;
      kept[i] = is_kda || i == 0 ? std::exp(log_decay(head, column, decay[column])) : kept[0];
    }
    const double step = o_.beta_scale * (spec_.activated ? beta[head]
                                         : is_delta      ? sigmoid(beta[head])
                                                         : time_step(decay[head] + dt_bias_[head]));
    for (int64_t at = head * spec_.value_dim; at < (head + 1) * spec_.value_dim; ++at) {
      Row& row = state_[at];
      for (int64_t i = 0; i < size; ++i) row[i] *= kept[i];
      const double value = input[all_.first_value + at];
      const double update = step * (value - (is_delta ? dot(row, key) : 0));
      for (int64_t i = 0; i < size; ++i) row[i] += update * key[i];
      output[at] = all_.scale * dot(row, query) + (skip_.empty() ? 0 : skip_[head] * value);
    }
  }

  void normalize(Row& output, const Row& gate) const {
    Row gated = output;
    for (size_t i = 0; i < gated.size(); ++i)
      gated[i] *= sigmoid(gate[i]) * (spec_.norm == GatedNorm::ThenSigmoid ? 1 : gate[i]);
    const int width = shape_of(spec_).norm_width();
    for (size_t first = 0; first < output.size(); first += width) {
      const std::span measured(&(spec_.norm == GatedNorm::AfterSilu ? gated : output)[first],
                               width);
      const double rms = std::sqrt(dot(measured, measured) / width + o_.epsilon);
      for (size_t i = first; i < first + width; ++i)
        output[i] = gated[i] / rms * norm_weight_[i % norm_weight_.size()];
    }
  }

  const RecurrentSpec& spec_;
  const RecurrentOperands& o_;
  const device::recurrent::Arguments& all_;
  Convolution convolution_;
  std::vector<Row> state_;  ///< A row for each head and value channel.
  Row a_log_ = read_row(o_.a_log);
  Row dt_bias_ = read_row(o_.dt_bias);
  Row skip_ = read_row(o_.skip);
  Row norm_weight_ = read_row(o_.norm_weight);
};

}  // namespace

void reference(const RecurrentSpec& spec, const RecurrentOperands& operands,
               device::FaultRecord* faults) {
  const device::recurrent::Arguments all = arguments_of(spec, operands, faults);
  run_batch(all.batch, operands.output,
            [&](int initial) { return Layer(spec, operands, all, initial); });
}

void reference(const CausalConvSpec& spec, const CausalConvOperands& operands,
               device::FaultRecord* faults) {
  run_batch(batch_of(operands, faults), operands.output,
            [&](int initial) { return Convolution(operands, spec.silu, initial); });
}

}  // namespace sluice::recurrent
