#include "differential/trial.hpp"
#include "ops/recurrent_fixture.hpp"

namespace sluice::differential_recurrent_test {
namespace {

using namespace test;
using enum DType;

constexpr int64_t kSpareSlots = 4;

std::vector<int64_t> random_lengths(Trial& trial, bool are_equal) {
  std::vector<int64_t> lengths(trial.extent(3, 40));
  const int64_t most = trial.extent(80, 4000 / (std::ssize(lengths) + 6));
  for (int64_t& length : lengths)
    length = are_equal ? most : trial.pick({int64_t{1}, trial.between(0, most), most});
  return lengths;
}

/// Shuffles the slots. Of the spare ones, the last is only read, and the others take snapshots.
void choose_slots(Trial& trial, auto& operands) {
  const int64_t batch = operands.slots.shape[0], tokens = operands.input.shape[0];
  const std::vector<int64_t> order = permutation(trial, batch + kSpareSlots);
  std::vector<int64_t> slots(batch), initial(batch), snapshots(tokens, -1);
  for (int64_t i = 0; i < batch; ++i) {
    slots[i] = trial.between(0, 7) == 0 ? -1 : order[i];
    initial[i] = trial.pick({order[i], order.back(), int64_t{-1}});
  }
  for (int64_t i = 0; tokens > 0 && i < kSpareSlots - 1; ++i)
    snapshots[trial.between(0, tokens - 1)] = order[batch + i];
  operands.slots = index_tensor(trial.index_type(), slots);
  operands.initial_slots = trial.maybe(index_tensor(trial.index_type(), initial));
  operands.snapshot_slots = trial.maybe(index_tensor(trial.index_type(), snapshots));
}

RecurrentSpec random_spec(Trial& trial) {
  RecurrentSpec spec{
      .rule = trial.pick({Recurrence::GatedDelta, Recurrence::Kda, Recurrence::Mamba2}),
      .key_heads = trial.extent(2, 3),
      .key_dim = 8 * trial.extent(2, spec.rule == Recurrence::Mamba2 ? 32 : 16),
      .value_dim = 8 * trial.extent(2, spec.key_dim > 128 ? 16 : 32),
      .conv_width = trial.pick<int64_t>({0, 4, trial.between(2, 8)}),
      .norm = GatedNorm(trial.between(0, 3)),
      .activated = trial.between(0, 3) == 0,
      .dtype = trial.pick({BF16, BF16, F16}),
      .state = trial.pick({F32, F32, BF16}),
      .portable = trial.portable};
  spec.heads = spec.key_heads * trial.extent(3, 10);
  return spec;
}

TEST_P(DifferentialPaths, Recurrent) {
  run_trials(20, [](Trial& trial) {
    const bool has_equal_shares = trial.coin();
    const RecurrentSpec spec = random_spec(trial);
    const std::vector<int64_t> lengths = random_lengths(trial, has_equal_shares);
    RecurrentCase given(spec, lengths, kSpareSlots, trial.between(0, 1000));
    trial.note(text_of(spec), ", ", testing::PrintToString(lengths));
    RecurrentOperands& host = given.operands;
    choose_slots(trial, host);
    if (has_equal_shares) host.query_starts = {};
    if (trial.coin()) host.max_query_length = std::max<int64_t>(std::ranges::max(lengths), 1);
    if (trial.coin()) host.scale = 0.3F;
    if (trial.coin()) host.beta_scale = 1.5F;
    if (!spec.activated && trial.between(0, 3) == 0) host.decay_bound = 5;
    if (!spec.activated && trial.coin()) host.min_step = 0.2F, host.max_step = 1.5F;
    host.skip = trial.maybe(host.skip);
    host.conv_bias = trial.maybe(host.conv_bias);

    // A norm magnifies the error of a token whose output is small, so it is checked apart.
    const RecurrentCase bare = given.without_norm();
    RecurrentCase actual = bare;
    actual.operands = run_scattered<RecurrentPlan>(trial, bare.spec, bare.operands);
    expect_within_bound(actual, bare.expected());
    if (spec.norm == GatedNorm::Off) return;
    actual.spec = given.spec;
    actual.operands.gate = host.gate;
    actual.operands.norm_weight = host.norm_weight;
    apply_norm(actual);
    host = run_scattered<RecurrentPlan>(trial, given.spec, host);
    expect_within_bound(given, actual);
  });
}

TEST_P(Differential, CausalConv) {
  run_trials(20, [](Trial& trial) {
    const CausalConvSpec spec{8 * trial.extent(3, 200), trial.between(2, 8), trial.coin(),
                              trial.pick({BF16, F16})};
    const std::vector<int64_t> lengths = random_lengths(trial, false);
    trial.note(spec.channels, " channels, width ", spec.width, ", ",
               testing::PrintToString(lengths));
    std::vector<int64_t> starts{0};
    for (const int64_t length : lengths) starts.push_back(starts.back() + length);
    const auto rows = [&] { return trial.normal(spec.dtype, {starts.back(), spec.channels}); };
    const int64_t batch = std::ssize(lengths);
    CausalConvOperands host{
        .input = rows(),
        .input_gate = trial.maybe(rows()),
        .output_gate = trial.maybe(rows()),
        .weight = trial.normal(trial.float_type(), {spec.channels, spec.width}),
        .bias = trial.maybe(trial.normal(trial.float_type(), {spec.channels})),
        .state = trial.normal(spec.dtype, {batch + kSpareSlots, spec.width - 1, spec.channels}),
        .output = rows(),
        .slots = integers(lengths),
        .query_starts = index_tensor(trial.index_type(), starts)};
    choose_slots(trial, host);
    const CausalConvOperands results = run_both<CausalConvPlan>(trial, spec, host);
    expect_within_a_step(results.output, host.output, 0x1p-4);
    EXPECT_EQ(values_of(results.state), values_of(host.state));
  });
}

}  // namespace
}  // namespace sluice::differential_recurrent_test
