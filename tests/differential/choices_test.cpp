// Plans that choose: RoutingPlan and SamplePlan. Where fp32 cannot tell two choices apart, either
// is right. The reference finds those rows: it runs again with its inputs nudged each way.

#include <gmock/gmock.h>

#include <cmath>

#include "differential/trial.hpp"

namespace sluice::differential_choices_test {
namespace {

using namespace test;

std::vector<int32_t> row_of(const TensorView& matrix, int64_t row) {
  const auto* first = static_cast<const int32_t*>(matrix.data) + row * matrix.strides[0];
  return {first, first + matrix.strides[0]};
}

TEST_P(Differential, Routing) {
  run_trials(80, [](Trial& trial) {
    RoutingSpec spec{.scoring = static_cast<Scoring>(trial.between(0, 2)),
                     .renormalize = trial.coin(),
                     .groups = trial.coin() ? 1 : trial.between(2, 32),
                     .logits = trial.float_type()};
    const int64_t group_size = trial.extent(8, 1024 / spec.groups);
    spec.experts = spec.groups * group_size;
    spec.top_groups = trial.between(1, spec.groups);
    spec.top_k = trial.between(1, std::min<int64_t>(32, spec.top_groups * group_size));
    const Dims slots{trial.extent(5, 200), spec.top_k};
    trial.note(slots, " of ", spec.experts, " experts in ", spec.top_groups, " of ", spec.groups,
               " groups, scoring ", static_cast<int>(spec.scoring), ", renormalize ",
               spec.renormalize, ", ", spec.logits);
    const TensorView logits = trial.normal(spec.logits, {slots[0], spec.experts});
    const TensorView bias = trial.maybe(trial.normal(trial.float_type(), {spec.experts}));
    const float scale = trial.pick({1.0F, 2.5F});
    const auto reference = [&](const TensorView& selection_bias) {
      RoutingOperands host{logits, selection_bias, host_tensor(DType::I32, slots),
                           host_tensor(DType::F32, slots), scale};
      RoutingPlan(trial.host, spec).execute(trial.host, host);
      return host;
    };
    const RoutingOperands expected = reference(bias);
    // Otherwise the logits themselves are ranked, with no rounding.
    const bool ranks_scores =
        bias.is_set() || (spec.scoring == Scoring::Sigmoid && spec.groups > 1);
    const Values biases = bias.is_set() ? values_of(bias) : Values(spec.experts);
    const Values noise = values_of(trial.normal(DType::F32, {spec.experts}));
    const auto nudged_ids = [&](double nudge) {
      const auto value = [&](int64_t expert) { return biases[expert] + nudge * noise[expert]; };
      return ranks_scores ? reference(generate(DType::F32, {spec.experts}, value)).ids
                          : expected.ids;
    };
    const TensorView above = nudged_ids(0x1p-16);
    const TensorView below = nudged_ids(-0x1p-16);

    const RoutingOperands operands{
        trial.scatter(logits), trial.shift(bias),
        trial.shift(index_tensor(trial.pick({DType::I32, DType::U32}),
                                 std::vector<int64_t>(element_count(slots), -1))
                        .reshape(slots)),
        trial.shift(filled(DType::F32, slots, NAN)), scale};
    RoutingPlan(trial.stream, spec).execute(trial.stream, operands);
    const TensorView ids = trial.gather(operands.ids);
    const TensorView weights = trial.gather(operands.weights);
    for (int64_t token = 0; token < slots[0]; ++token) {
      const bool is_close = row_of(above, token) != row_of(below, token);
      if (is_close && row_of(ids, token) != row_of(expected.ids, token)) continue;
      ASSERT_EQ(row_of(ids, token), row_of(expected.ids, token)) << "token " << token;
      ASSERT_THAT(values_of(weights.slice(0, token, token + 1)),
                  testing::Pointwise(testing::DoubleNear(3e-6),
                                     values_of(expected.weights.slice(0, token, token + 1))))
          << "token " << token;
    }
  });
}

TEST_P(Differential, Sample) {
  run_trials(60, [](Trial& trial) {
    const SampleSpec spec{trial.extent(300, 200'000), trial.float_type()};
    const int64_t rows = trial.extent(5, std::min<int64_t>(300, 400'000 / spec.vocabulary));
    trial.note(spec.logits, Dims{rows, spec.vocabulary});
    const Values normal = values_of(trial.normal(DType::F32, {rows, spec.vocabulary}));
    const int64_t unmasked = trial.between(0, spec.vocabulary - 1);
    const int64_t masked_share = trial.pick({0, 0, 1, 9});
    const TensorView logits = generate(spec.logits, {rows, spec.vocabulary}, [&](int64_t i) {
      const bool is_masked = i % spec.vocabulary != unmasked && trial.between(0, 9) < masked_share;
      return is_masked ? trial.pick<double>({-INFINITY, NAN}) : 3 * normal[i];
    });
    std::vector<int64_t> seeds(rows), top_k(rows);
    Values temperature(rows), top_p(rows);
    for (int64_t row = 0; row < rows; ++row) {
      seeds[row] = trial.between(0, int64_t{1} << 62);
      top_k[row] = trial.pick({0, 0, 1, 2, 50, 900});
      temperature[row] = trial.pick({0.0, 0.2, 0.7, 1.0, 3.0});
      top_p[row] = trial.pick({1.0, 0.9, 0.3, 0.001});
    }
    const int64_t given = trial.between(0, 9);  // A bit for each optional operand, or greedy.
    const auto host_operands = [&](double nudge) {
      const auto nudged = [&](const Values& values) {
        return generate(DType::F32, {rows}, [&](int64_t row) { return values[row] * (1 + nudge); });
      };
      SampleOperands host{.logits = logits,
                          .tokens = index_tensor(DType::I32, std::vector<int64_t>(rows, -1))};
      if (given >= 8) return host;
      host.seeds = index_tensor(DType::I64, seeds);
      if ((given & 1) != 0) host.temperature = nudged(temperature);
      if ((given & 2) != 0) host.top_k = index_tensor(DType::I32, top_k);
      if ((given & 4) != 0) host.top_p = nudged(top_p);
      return host;
    };

    using Operands = SampleOperands;
    Operands operands = host_operands(0);
    for (const auto each : {&Operands::logits, &Operands::seeds, &Operands::temperature,
                            &Operands::top_k, &Operands::top_p, &Operands::tokens}) {
      operands.*each = trial.scatter(operands.*each);
    }
    SamplePlan(trial.stream, spec).execute(trial.stream, operands);
    const std::array expected{host_operands(0), host_operands(1e-4), host_operands(-1e-4)};
    for (const Operands& host : expected) SamplePlan(trial.host, spec).execute(trial.host, host);
    const TensorView tokens = trial.gather(operands.tokens);
    for (int64_t row = 0; row < rows; ++row) {
      ASSERT_THAT(row_of(tokens, row),
                  testing::AnyOf(row_of(expected[0].tokens, row), row_of(expected[1].tokens, row),
                                 row_of(expected[2].tokens, row)))
          << "row " << row;
    }
    if (operands.seeds.is_set()) {
      EXPECT_EQ(bytes_of(trial.gather(operands.seeds)), bytes_of(expected[0].seeds));
    }
  });
}

}  // namespace
}  // namespace sluice::differential_choices_test
