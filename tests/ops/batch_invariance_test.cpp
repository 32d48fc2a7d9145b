// A row has the same bits in every batch. Outputs are f32 where they can be, since rounding to 16
// bits would hide most differences.

#include "formats/format.hpp"
#include "ops/bank_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;

/// Either side of every row count at which a linear or MoE schedule may change.
const std::vector<int64_t> kRowCounts{1,  2,   4,   5,   8,   9,   16,  17,  32,  33,  64,  65, 96,
                                      97, 128, 129, 192, 193, 256, 257, 300, 512, 513, 576, 577};

/// Gives the output of so many rows from `first` on, run as a batch of their own.
using RunRows = std::function<TensorView(int64_t first, int64_t count)>;

class BatchInvariance : public OnEveryPath {
 protected:
  [[nodiscard]] bool is_host() const { return stream().device().is_host(); }

  [[nodiscard]] TensorView poisoned(DType dtype, const Dims& shape) const {
    TensorView output = stream().allocate(dtype, shape);
    stream().fill_bytes(output, 0xFF);
    return output;
  }

  /// Runs all rows, and then random runs of them of each shorter length.
  void expect_same_in_every_batch(int64_t rows, const RunRows& run) {
    const TensorView whole = to_host(stream(), run(0, rows));
    for (const double value : values_of(whole.slice(0, rows - 1, rows)))
      ASSERT_TRUE(std::isfinite(value));
    for (const int64_t count : kRowCounts) {
      for (int64_t seen = 0; count < rows && seen < (is_host() ? 1 : 32); seen += count) {
        const int64_t first = seen == 1 ? 0 : random.between(0, rows - count);
        ASSERT_TRUE(bytes_of(to_host(stream(), run(first, count))) ==
                    bytes_of(whole.slice(0, first, first + count)))
            << count << " rows from " << first << " of " << rows;
      }
    }
  }

  /// Small batches take turns on a plan of their own, as in an engine.
  template <class PlanType>
  auto plans_for(typename PlanType::Spec spec, int64_t PlanType::Spec::*limit) {
    spec.portable = GetParam().portable;
    spec.batch_invariant = true;
    const PlanType prefill(stream(), spec);
    spec.*limit = 4;
    return [this, prefill, decode = PlanType(stream(), spec)](int64_t count) {
      return count <= 4 && random.coin() ? decode : prefill;
    };
  }

  /// A tall weight repeats one matrix, which is quicker to make and to check.
  void expect_invariant_linear(WeightSpec kind, int64_t rows) {
    const int64_t copies = kind.n % 1024 == 0 ? 8 : 1;
    const int64_t n = std::exchange(kind.n, kind.n / copies);
    LinearResult source{.weights = {matrix_for(random, kind)},
                        .bias = random.normal(DType::F32, {kind.n}),
                        .alpha = 0.37F};
    add_input(random, source, kind.activation, rows);
    const TensorView bias = repeat_rows(stream(), source.bias.reshape({1, kind.n}), copies);
    LinearOperands all{
        .weight = pack(stream(), std::vector(copies, source.weights[0]), {kind.activation}),
        .bias = bias.reshape({n}),
        .alpha = source.alpha};
    if (source.input.is_set()) {
      all.input = padded_to_device(stream(), source.input);
    } else {
      all.quantized_input = upload(stream(), source.quantized_input);
    }
    const auto plan_for =
        plans_for<LinearPlan>({.weight = all.weight.spec(), .max_rows = rows, .output = DType::F32},
                              &LinearSpec::max_rows);
    const RunRows run = [&](int64_t first, int64_t count) {
      LinearOperands some = all;
      if (all.input.is_set()) {
        some.input = all.input.slice(0, first, first + count);
      } else {
        some.quantized_input = slice_rows(all.quantized_input, first, first + count);
      }
      some.output = poisoned(DType::F32, {count, n});
      plan_for(count).execute(stream(), some);
      return some.output;
    };
    expect_same_in_every_batch(rows, run);

    LinearResult last_row = source;
    take_input_rows(last_row, source, {static_cast<int32_t>(rows - 1)});
    last_row.output = to_host(stream(), run(rows - 1, 1).slice(1, n - kind.n, n));
    expect_within_bound(last_row);
  }

  /// With biases, a residual, a gated shared expert, and slots of no expert.
  void expect_invariant_moe(Pairing pairing, int experts, int64_t hidden, int64_t inner,
                            int64_t tokens) {
    constexpr int64_t kTopK = 4;
    const DType type = pairing.activation == DType::F16 ? DType::F16 : DType::BF16;
    const auto normal = [&](const Dims& shape) {
      return to_device(stream(), random.normal(type, shape));
    };
    const TestBank gate_up =
        random_bank(random, pairing, experts, 2 * inner, hidden, Gating::Halves);
    const TestBank down = random_bank(random, pairing, experts, hidden, inner);
    Ints ids(tokens * kTopK);
    for (int32_t& id : ids)
      id = static_cast<int32_t>(random.between(-1, random.between(0, experts - 1)));
    const MoeOperands all{.input = normal({tokens, hidden}),
                          .ids = to_device(stream(), host_view(ids).reshape({tokens, kTopK})),
                          .weights = normal({tokens, kTopK}),
                          .gate_up = gate_up.pack(stream()),
                          .down = down.pack(stream()),
                          .gate_up_alphas = to_device(stream(), gate_up.alphas),
                          .down_alphas = to_device(stream(), down.alphas),
                          .gate_up_bias = to_device(stream(), gate_up.bias),
                          .down_bias = to_device(stream(), down.bias),
                          .residual = normal({tokens, hidden}),
                          .shared_output = normal({tokens, hidden}),
                          .shared_gate = to_device(stream(), filled(type, {hidden}, 0.05))};
    const auto plan_for = plans_for<MoePlan>({.gate_up = all.gate_up.spec(),
                                              .down = all.down.spec(),
                                              .top_k = kTopK,
                                              .max_tokens = tokens,
                                              .shared_expert = true},
                                             &MoeSpec::max_tokens);
    expect_same_in_every_batch(tokens, [&](int64_t first, int64_t count) {
      MoeOperands some = all;
      for (TensorView* view :
           {&some.input, &some.ids, &some.weights, &some.residual, &some.shared_output}) {
        *view = view->slice(0, first, first + count);
      }
      some.output = poisoned(type, {count, hidden});
      plan_for(count).execute(stream(), some);
      return some.output;
    });
  }

  Random random{1};
};
SLUICE_ON_EVERY_PATH(BatchInvariance);

using BatchInvariantFormat = BatchInvariance;
SLUICE_ON_EVERY_PAIRING(BatchInvariantFormat);

TEST_P(BatchInvariantFormat, Linear) {
  const auto [format, activation] = GetParam().pairing;
  const auto [n, k] = is_host()                  ? std::pair{24, 160}
                      : activation == DType::F16 ? std::pair{1024, 2880}
                                                 : std::pair{4096, 2048};
  expect_invariant_linear({format, n, k, activation, Gating::None, 128}, is_host() ? 18 : 600);
}

TEST_P(BatchInvariantFormat, Moe) {
  if (GetParam().pairing.activation == DType::F32) GTEST_SKIP() << "experts take no f32";
  if (is_host()) return expect_invariant_moe(GetParam().pairing, 3, 32, 32, 6);
  expect_invariant_moe(GetParam().pairing, 8, 512, 384, 300);
}

TEST_P(BatchInvariance, OneRowAloneAndAmong300) {
  expect_invariant_linear({NVFP4, is_host() ? 16 : 4096, is_host() ? 32 : 4096}, 300);
}

TEST_P(BatchInvariance, Routers) {
  for (const WeightFormat format : {BF16, F32})
    expect_invariant_linear({format, 24, is_host() ? 40 : 7168, code_dtype(format)}, 300);
}

TEST_P(BatchInvariance, ShortGroupsAndActOrder) {
  expect_invariant_linear({INT4, 40, 1024, DType::BF16, Gating::None, 32, true}, 40);
}

TEST_P(BatchInvariance, MoeThatSpreadsItsTokens) {
  for (const Pairing pairing : {kNvfp4, {FP8Block, DType::E4M3}})
    expect_invariant_moe(pairing, 2, 160, is_host() ? 32 : 2048, is_host() ? 3 : 256);
}

TEST_P(BatchInvariance, GroupsOfAnyHeight) {
  const int32_t rows = is_host() ? 6 : 200;
  for (const Pairing pairing : {Pairing{INT4, DType::BF16}, {FP8Block, DType::E4M3}}) {
    const TestBank bank = random_bank(random, pairing, 2, 128, is_host() ? 128 : 1152);
    LinearResult source{.weights = bank.matrices};
    add_input(random, source, bank.activation, rows);
    const GroupedOperands all = grouped_operands(stream(), bank, source, rows);
    const IndexedPlan indexed(stream(), {.bank = all.bank.spec(),
                                         .max_groups = 1,
                                         .max_group_rows = rows,
                                         .output = DType::F32,
                                         .portable = GetParam().portable,
                                         .batch_invariant = true});
    const VariablePlan variable(stream(), {.bank = all.bank.spec(),
                                           .max_groups = 2,
                                           .max_group_rows = rows,
                                           .max_rows = rows,
                                           .output = DType::F32,
                                           .portable = GetParam().portable,
                                           .batch_invariant = true});
    const auto on_device = [&](const Ints& ints) { return to_device(stream(), host_view(ints)); };
    const RunRows run = [&](int64_t first, int64_t count) {
      GroupedOperands some = all;
      if (all.input.is_set()) {
        some.input = all.input.slice(0, first, first + count);
      } else {
        some.quantized_input = slice_rows(all.quantized_input, first, first + count);
      }
      some.output = poisoned(DType::F32, {count, 128});
      if (random.coin()) {
        indexed.execute(stream(), on_device({1}), some);
      } else {
        const auto cut = static_cast<int32_t>(random.between(0, count));
        const auto rest = static_cast<int32_t>(count - cut);
        variable.execute(stream(), {on_device({1, 1}), on_device({rest, cut}), on_device({cut, 0})},
                         some);
      }
      return some.output;
    };
    expect_same_in_every_batch(rows, run);
    expect_groups(stream(), bank, source, run(0, 3), {{1, 0, count_from(0, 3)}});
  }
}

TEST_P(BatchInvariance, AFusedNormHasTheBitsOfAnRmsNormPlan) {
  const int64_t rows = is_host() ? 3 : 96;
  for (const auto& [format, type, n, k] : {std::tuple{NVFP4, DType::BF16, 128, 4096},
                                           {BF16, DType::BF16, 128, 2880},
                                           {INT4, DType::F16, 40, 8192},
                                           {FP8, DType::BF16, 40, 72}}) {
    // The squares of the first two rows leave fp32's range.
    Values values = values_of(random.normal(type, {rows, k}));
    for (int i = 0; type == DType::BF16 && i < 2 * k; ++i) values[i] *= i < k ? 1e28 : 1e-28;
    const TensorView input =
        to_device(stream(), generate(type, {rows, k}, [&](int64_t i) { return values[i]; }));
    const TensorView norm = to_device(stream(), random.normal(type, {k}));
    const PackedWeight weight =
        pack(stream(), random_matrix(random, format, is_host() ? 2 : n, k), {type});
    LinearSpec spec{.weight = weight.spec(),
                    .max_rows = rows,
                    .output = DType::F32,
                    .portable = GetParam().portable,
                    .batch_invariant = true};
    const TensorView normalized = poisoned(type, input.shape);
    const TensorView expected = poisoned(DType::F32, {rows, spec.weight.n});
    RmsNormPlan(stream(), {.k = k, .max_rows = rows, .dtype = type})
        .execute(stream(), {.input = input, .weight = norm, .output = normalized, .epsilon = 0});
    LinearPlan(stream(), spec)
        .execute(stream(), {.input = normalized, .weight = weight, .output = expected});

    spec.normalizes = true;
    const LinearPlan plan(stream(), spec);
    for (const int64_t count : {int64_t{1}, rows}) {
      const TensorView output = poisoned(DType::F32, expected.shape);
      for (int64_t first = 0; first < rows; first += count) {
        plan.execute(stream(), {.input = input.slice(0, first, first + count),
                                .weight = weight,
                                .output = output.slice(0, first, first + count),
                                .norm_weight = norm,
                                .norm_epsilon = 0});
      }
      EXPECT_TRUE(bytes_of(to_host(stream(), output)) == bytes_of(to_host(stream(), expected)))
          << spec.weight << " by " << plan.describe(count);
    }
  }
}

TEST_P(BatchInvariance, NormsNeedNoOption) {
  const int64_t rows = is_host() ? 6 : 600;
  for (const int64_t k : {128, 2880}) {
    const TensorView input = to_device(stream(), random.normal(DType::F32, {rows, k}));
    expect_same_in_every_batch(rows, [&](int64_t first, int64_t count) {
      TensorView output = poisoned(DType::F32, {count, k});
      RmsNormPlan(stream(), {.k = k, .max_rows = count, .dtype = DType::F32})
          .execute(stream(), {.input = input.slice(0, first, first + count), .output = output});
      return output;
    });
  }
}

TEST_P(BatchInvariance, RoutingNeedsNoOption) {
  const int64_t tokens = is_host() ? 6 : 600;
  const TensorView logits = to_device(stream(), random.normal(DType::BF16, {tokens, 128}));
  const RoutingPlan plan(stream(), {.experts = 128, .top_k = 8});
  expect_same_in_every_batch(tokens, [&](int64_t first, int64_t count) {
    TensorView weights = poisoned(DType::F32, {count, 8});
    plan.execute(stream(), {.logits = logits.slice(0, first, first + count),
                            .ids = poisoned(DType::I32, {count, 8}),
                            .weights = weights});
    return weights;
  });
}

TEST_P(BatchInvariance, HeadLinearNeedsNoOption) {
  const int64_t tokens = is_host() ? 6 : 600;
  const TensorView input = to_device(stream(), random.normal(DType::BF16, {tokens, 512}));
  const MatrixView weight = upload(stream(), random_matrix(random, BF16, 4 * 32, 512));
  const HeadLinearPlan plan(stream(), {.heads = 4, .input_dim = 512, .output_dim = 32});
  expect_same_in_every_batch(tokens, [&](int64_t first, int64_t count) {
    TensorView output = poisoned(DType::BF16, {count, 4, 32});
    plan.execute(stream(), {input.slice(0, first, first + count), weight, output});
    return output;
  });
}

TEST(BatchInvariantQuantizing, RefusesAScaleFromSeveralRows) {
  const auto make = [](WeightFormat format, ScaleSpan span, bool given_scale) {
    return [=] {
      (void)QuantizePlan(Context::host().create_stream(), {.format = format,
                                                           .k = 128,
                                                           .max_rows = 4,
                                                           .span = span,
                                                           .given_scale = given_scale,
                                                           .batch_invariant = true});
    };
  };
  for (const auto& [format, span] :
       {std::pair{NVFP4, ScaleSpan::Row}, {FP8, ScaleSpan::Tensor}, {FP8Block, ScaleSpan::Block}}) {
    EXPECT_THAT(
        make(format, span, false),
        fails_with(ErrorCode::InvalidArgument, "batch_invariant: expected scales of single"));
    EXPECT_NO_THROW(make(format, format == FP8Block ? ScaleSpan::Row : span, format != FP8Block)());
  }
}

}  // namespace
}  // namespace sluice::test
