#include "core/sizes.hpp"
#include "differential/trial.hpp"
#include "ops/lora_fixture.hpp"

namespace sluice::test {
namespace {

LoraBatch random_lora_batch(Trial& trial, int64_t rank) {
  const int64_t tokens = trial.extent(6, 700), slots = trial.extent(3, 20);
  LoraBatch batch = LoraBatch::random(trial, tokens, slots, trial.pick({1, 5, 100}));
  if (trial.coin()) batch.vary_ranks(trial, rank);
  return batch;
}

TensorView typed_adapters(Trial& trial, const LoraBatch& batch) {
  return index_tensor(trial.index_type(), {batch.adapters.begin(), batch.adapters.end()});
}

RowGate random_row_gate(Trial& trial) {
  const std::vector<RowGate> gates = all_row_gates();
  return gates[trial.between(0, std::ssize(gates) - 1)];
}

TEST_P(DifferentialPaths, LoraShrink) {
  run_trials(30, [](Trial& trial) {
    const LoraShrinkSpec spec{8 * trial.extent(8, 300), 8 * trial.extent(4, 16), trial.extent(3, 8),
                              trial.pick({DType::BF16, DType::F16}), trial.portable};
    const LoraBatch batch = random_lora_batch(trial, spec.rank);
    trial.note(describe_case(spec));
    LoraShrinkOperands host = random_shrink(trial, spec, batch);
    host.adapters = typed_adapters(trial, batch);
    host.output = run_scattered<LoraShrinkPlan>(trial, spec, host).output;
    expect_shrunk(spec, batch, host);
  });
}

TEST_P(Differential, LoraExpand) {
  run_trials(40, [](Trial& trial) {
    const RowGate gate = trial.coin() ? random_row_gate(trial) : RowGate{};
    LoraExpandSpec spec{{},
                        8 * trial.extent(4, 16),
                        gate.gate,
                        gate.interleaved,
                        trial.pick({DType::BF16, DType::F16})};
    const auto width = [&] { return 8 * gate.inputs() * trial.extent(4, 40); };
    if (gate.gating() == Gating::Halves) {
      spec.widths.assign(trial.between(1, 2), width());
    } else {
      std::generate_n(std::back_inserter(spec.widths), trial.extent(3, 8), width);
    }
    const LoraBatch batch = random_lora_batch(trial, spec.rank);
    trial.note(describe_case(spec));
    LoraExpandOperands host = random_expand(trial, spec, batch);
    host.adapters = typed_adapters(trial, batch);
    host.output = run_scattered<LoraExpandPlan>(trial, spec, host).output;
    expect_expanded(spec, batch, host);
  });
}

TEST_P(Differential, Gate) {
  run_trials(40, [](Trial& trial) {
    const RowGate gate = random_row_gate(trial);
    const GateSpec spec{trial.pick({1, 8}) * trial.extent(20, 300), *gate.gate, gate.interleaved,
                        trial.float_type()};
    const int64_t rows = trial.extent(4, 200);
    trial.note(spec.dtype, Dims{rows, spec.width});
    GateOperands host{normal_rows(trial, spec.dtype, rows, gate.inputs() * spec.width),
                      filled(spec.dtype, {rows, spec.width}, NAN)};
    host.output = run_scattered<GatePlan>(trial, spec, host).output;
    expect_gated(spec, host);
  });
}

}  // namespace
}  // namespace sluice::test
