#include "recurrent.hpp"

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// One case, with copies of its state to rotate through.
class RecurrentCase {
 public:
  RecurrentCase(const Stream& stream, const RecurrentSpec& spec, int64_t batch, int64_t length)
      : stream_(stream), spec_(spec), batch_(batch), length_(length) {
    const int64_t tokens = batch * length, width = spec.heads * spec.value_dim;
    spec_.max_tokens = tokens;
    spec_.max_batch = batch;
    const auto rows = [&](int64_t count, int64_t columns, DType dtype = DType::BF16) {
      return random_activations(stream, dtype, count, columns);
    };
    const auto constant = [&](const Dims& shape, double value, DType dtype = DType::F32) {
      TensorView all = stream.allocate(dtype, shape);
      stream.fill(all, value);
      return all;
    };
    std::vector<int> slots(batch);
    std::iota(slots.rbegin(), slots.rend(), 0);
    const int64_t decays = spec.heads * (spec.rule == Recurrence::Kda ? spec.key_dim : 1);
    const bool is_mamba = spec.rule == Recurrence::Mamba2;
    operands_ = {.input = rows(tokens, spec.channels()),
                 .decay = rows(tokens, decays),
                 .beta = is_mamba ? TensorView{} : rows(tokens, spec.heads),
                 .a_log = constant({spec.heads}, -3),
                 .dt_bias = rows(1, decays, DType::F32).reshape({decays}),
                 .skip = is_mamba ? constant({spec.heads}, 1) : TensorView{},
                 .output = constant({tokens, width}, NAN, DType::BF16),
                 .slots = to_device(stream, host_view(slots))};
    if (spec.conv_width > 0) {
      operands_.conv_weight = rows(spec.channels(), spec.conv_width);
      operands_.gate = rows(tokens, width);
      operands_.norm_weight = constant({is_mamba ? width : spec.value_dim}, 1);
    }
    const int64_t state_size = width * spec.key_dim;
    const int64_t history = std::max<int64_t>(spec.conv_width - 1, 0);
    bytes = batch * (8 * state_size + 4 * history * spec.channels());
    for (const TensorView& view : {operands_.input, operands_.decay, operands_.beta, operands_.gate,
                                   operands_.conv_weight, operands_.output})
      bytes += view.is_set() ? view.size_bytes() : 0;
    // A prefill's rows alone are about as large as L2, so it has copies of those too.
    const int copies = rotation_count(length > 1 ? bytes : 4 * batch * state_size);
    for (int copy = 0; copy < copies; ++copy) {
      RecurrentOperands& own = copies_.emplace_back(operands_);
      if (length > 1) own.input = rows(tokens, spec.channels());
      own.state = rows(batch, state_size, DType::F32)
                      .reshape({batch, spec.heads, spec.value_dim, spec.key_dim});
      if (history == 0) continue;
      own.conv_state =
          rows(batch * history, spec.channels()).reshape({batch, history, spec.channels()});
    }
  }

  [[nodiscard]] double time() const {
    const RecurrentPlan plan(stream_, spec_);
    check(plan);
    return time_us(stream_, static_cast<int>(copies_.size()),
                   [&](int copy) { plan.execute(stream_, copies_[copy]); });
  }

  int64_t bytes;

 private:
  /// The last sequence has slot 0.
  void check(const RecurrentPlan& plan) const {
    const int64_t first = (batch_ - 1) * length_, end = first + std::min<int64_t>(length_, 130);
    RecurrentOperands host = copies_[0];
    for (TensorView* view : {&host.input, &host.decay, &host.beta, &host.gate, &host.output})
      if (view->is_set()) *view = view->slice(0, first, end);
    for (TensorView* view : {&host.state, &host.conv_state})
      if (view->is_set()) *view = view->slice(0, 0, 1);
    host.slots = host.slots.slice(0, batch_ - 1, batch_);
    for (const OperandInfo& row : RecurrentPlan::operands()) {
      if (row.kind != OperandInfo::Kind::Tensor) continue;
      if (auto& view = row.in<TensorView>(&host); view.is_set()) view = to_host(stream_, view);
    }
    const Stream on_host = Context::host().create_stream();
    RecurrentPlan(on_host, spec_).execute(on_host, host);
    plan.execute(stream_, copies_[0]);
    std::vector<double> actual(host.output.size()), expected(host.output.size());
    decode(DType::BF16, to_host(stream_, operands_.output.slice(0, first, end)).data, actual);
    decode(DType::BF16, host.output.data, expected);
    double errors = 0, squares = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      errors += (actual[i] - expected[i]) * (actual[i] - expected[i]);
      squares += expected[i] * expected[i];
    }
    if (!(std::sqrt(errors / squares) <= 0x1p-6))
      throw std::runtime_error(concat("a recurrent layer is off by ", std::sqrt(errors / squares)));
  }

  Stream stream_;
  RecurrentSpec spec_;
  int64_t batch_;
  int64_t length_;
  RecurrentOperands operands_;
  std::vector<RecurrentOperands> copies_;
};

}  // namespace

void run_recurrent_suite(const Stream& stream, Report& report) {
  using enum Recurrence;
  const auto layers = std::to_array<std::pair<const char*, RecurrentSpec>>(
      {{"delta", {GatedDelta, 32, 16, 128, 128, 0, 1, 4, GatedNorm::ThenSilu}},
       {"kda", {Kda, 32, 32, 128, 128, 0, 1, 4, GatedNorm::ThenSigmoid}},
       {"mamba2", {Mamba2, 128, 8, 128, 64, 0, 1, 4, GatedNorm::AfterSilu}}});
  constexpr auto kBatches = std::to_array<std::pair<int64_t, int64_t>>(
      {{1, 1}, {32, 1}, {128, 1}, {1, 2048}, {1, 8192}, {8, 1024}});
  report.expect(layers.size() * kBatches.size());
  Floor floor(stream);
  for (const auto& [name, layer] : layers) {
    for (const auto& [batch, length] : kBatches) {
      RecurrentSpec timed = layer;
      if (length > 1) timed.conv_width = 0, timed.norm = GatedNorm::Off;
      const RecurrentCase given(stream, timed, batch, length);
      const double us = given.time();
      report.add(
          {{"suite", "recurrent"},
           {"format", "bf16"},
           {"case", concat(name, length > 1 ? " prefill" : " decode")},
           {"m", batch * length},
           {"batch", batch},
           {"heads", layer.heads},
           {"key_heads", layer.key_heads},
           {"key_dim", layer.key_dim},
           {"value_dim", layer.value_dim},
           {"us", us},
           {"layer_us", length > 1 ? RecurrentCase(stream, layer, batch, length).time() : us},
           {"floor_us", floor.read_us(given.bytes)},
           {"peers", Row::object()}});
    }
  }
}

}  // namespace sluice::bench
