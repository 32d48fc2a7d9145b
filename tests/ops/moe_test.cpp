#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/moe_fixture.hpp"
#include "runtime/cuda/graph.hpp"
#include "support/expect_error.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;
using testing::ElementsAre;
using testing::IsEmpty;

SLUICE_ON_EVERY_PATH(Moe);

/// f16 runs the same code as bf16, so one format stands for the others. f32 is not taken.
std::vector<Path> moe_paths() {
  std::vector<Path> paths = all_paths_and_pairings();
  std::erase_if(paths, [](const Path& path) {
    return path.pairing.activation == DType::F32 || path.emulates_block_scaled ||
           (path.pairing.activation == DType::F16 && path.pairing.format != MXFP4);
  });
  return paths;
}

class MoeFormats : public Moe {};
SLUICE_ON_PATHS(MoeFormats, moe_paths());

TEST_P(MoeFormats, EqualsEachExpertsLinearProductsForEvenAndSkewedRoutes) {
  Random random(1);
  const Layer layer(random, GetParam().pairing);
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan = moe_plan(operands, kTopK, 200);
  for (const int tokens : {1, 3, 16, 50, 128, 200}) {
    for (const bool skewed : {false, true}) {
      const Values expected = route(
          random, layer, random_ids(random, tokens * kTopK, kExperts, skewed), kTopK, operands);
      plan.execute(stream(), operands);
      expect_output(operands, expected, layer);
    }
  }
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
}

TEST_P(MoeFormats, ExpertsMayHaveNoGate) {
  Random random(12);
  Layer layer(random, GetParam().pairing, 4);
  layer.gate_up = random_bank(random, GetParam().pairing, 4, 160, 224);
  layer.gate = {GateFunction::ReLU2};
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan = moe_plan(operands, 2, 140, layer.gate);
  for (const int tokens : {1, 16, 140}) {
    const Values expected =
        route(random, layer, random_ids(random, 2 * tokens, 4, false), 2, operands);
    plan.execute(stream(), operands);
    expect_output(operands, expected, layer);
  }
}

TEST_P(Moe, Fp4RowsAreAsAccurateWithAFactorADivisorOrNoScale) {
  Random random(11);
  Layer layer(random, {NVFP4, DType::E2M1}, 4);
  layer.gate_up.bias = layer.down.bias = {};
  Layer unrounded = layer;
  unrounded.gate_up.activation = unrounded.down.activation = DType::BF16;
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan = moe_plan(operands, 2, 140);
  for (const int tokens : {1, 16, 140}) {
    for (const double rms : {1e-4, 0.1, 3e3}) {
      const Ints ids = random_ids(random, 2 * tokens, 4, true);
      route(random, layer, ids, 2, operands);
      const Values unit = values_of(random.normal(DType::F32, operands.input.shape));
      const TensorView input =
          generate(DType::BF16, operands.input.shape, [&](int64_t i) { return rms * unit[i]; });
      stream().copy_blocking(operands.input, input);
      const Values exact =
          unrounded.expected(input, ids, values_of(to_host(stream(), operands.weights)));
      const double factor = 4 * rms / 2688;
      for (const double scale : {0.0, factor, 1 / factor}) {
        operands.gate_up_input_scale = operands.down_input_scale =
            scale == 0 ? TensorView{} : to_device(stream(), filled(DType::F32, {1}, scale));
        plan.execute(stream(), operands);
        const Values actual = values_of(to_host(stream(), operands.output));
        double error = 0;
        double norm = 0;
        for (size_t i = 0; i < exact.size(); ++i) {
          error = std::hypot(error, actual[i] - exact[i]);
          norm = std::hypot(norm, exact[i]);
        }
        // FP4 errs by a tenth in each of the gate, its partner and their GEMM.
        EXPECT_LT(error, (tokens == 1 ? 0.3 : 0.2) * norm) << tokens << " " << rms << " " << scale;
      }
    }
  }
}

class MoeFusedQuantizing : public Moe {
 protected:
  /// From the rows that a norm would have written.
  void expect_right_when_quantized(Random& random, const Layer& layer, int top_k,
                                   const Ints& token_counts) const {
    MoeOperands operands = layer.operands(stream());
    operands.inner_scale = layer.inner_scale;
    const BankSpec bank = operands.gate_up.spec();
    const int most = std::ranges::max(token_counts);
    const MoePlan plan(stream(), {.gate_up = bank,
                                  .down = operands.down.spec(),
                                  .top_k = top_k,
                                  .max_tokens = most,
                                  .gate = layer.gate,
                                  .portable = GetParam().portable,
                                  .quantized_input = true,
                                  .given_inner_scale = layer.inner_scale.has_value()});
    const QuantizePlan quantize(
        stream(), {.format = input_format(bank.weight), .k = bank.weight.k, .max_rows = most});
    for (const int tokens : token_counts) {
      const Ints ids = random_ids(random, tokens * top_k, static_cast<int>(bank.matrices), false);
      const Values expected = route(random, layer, ids, top_k, operands);
      operands.quantized_input = quantize.allocate_output(tokens);
      quantize.execute(stream(), {std::exchange(operands.input, {}), operands.quantized_input});
      plan.execute(stream(), operands);
      expect_output(operands, expected, layer);
    }
  }
};
SLUICE_ON_EVERY_PATH(MoeFusedQuantizing);

TEST_P(MoeFusedQuantizing, TakesQuantizedRowsAndAGivenInnerScale) {
  Random random(13);
  for (const WeightFormat format : {MXFP4, NVFP4, INT4, FP8, FP8Block}) {
    Layer layer(random, {format, DType::E4M3}, 4);
    if (format != FP8Block) layer.inner_scale = 0.07;
    if (format == NVFP4) {
      layer.gate_up = random_bank(random, {format, DType::E4M3}, 4, 160, 224);
      layer.gate = {GateFunction::ReLU2};
    }
    expect_right_when_quantized(random, layer, 2, {1, 16, 140});
  }
}

TEST_P(MoeFusedQuantizing, SpreadsQuantizedRows) {
  if (stream().device().is_host()) GTEST_SKIP() << "only a GPU spreads rows";
  Random random(14);
  for (const WeightFormat format : {MXFP4, FP8Block})
    expect_right_when_quantized(random, {random, {format, DType::E4M3}, 2, 160, 2048}, 4, {256});
}

TEST_P(MoeFusedQuantizing, WhatDoesNotMatchTheSpecIsRefused) {
  Random random(15);
  const Layer layer(random, {MXFP4, DType::E4M3}, 2, 64, 32);
  MoeOperands operands = layer.operands(stream());
  route(random, layer, {0, 1}, 2, operands);
  MoeSpec spec{operands.gate_up.spec(), operands.down.spec(), 2, 1};
  const auto execute = [&] { MoePlan(stream(), spec).execute(stream(), operands); };
  operands.inner_scale = 1;
  EXPECT_THAT(execute, refuses("inner_scale: expected none without given_inner_scale"));
  spec.given_inner_scale = true;
  operands.inner_scale = {};
  EXPECT_THAT(execute, refuses("inner_scale: expected one with given_inner_scale"));
  operands.inner_scale = 0;
  EXPECT_THAT(execute, refuses("inner_scale: expected 2^-40 to 2^40, got 0"));
  operands.inner_scale = 1;
  spec.quantized_input = spec.shared_expert = true;
  operands.shared_output = operands.output;
  EXPECT_THAT(execute, refuses("quantized_input: expected fp8"));
  operands.quantized_input = {FP8, stream().allocate(DType::E4M3, {1, 64}),
                              stream().allocate(DType::F32, {1})};
  operands.shared_gate = std::exchange(operands.input, {}).reshape({64});
  EXPECT_THAT(execute, refuses("input: expected one beside shared_gate"));
  spec.down.weight.activation = DType::BF16;
  EXPECT_THAT(execute, refuses("given_inner_scale: expected a down bank that takes FP8"));
  spec.gate_up.weight.activation = DType::BF16;
  EXPECT_THAT(execute, refuses("quantized_input: expected a gate_up bank that takes FP8"));
}

/// Only the tuned kernels spread tokens.
std::vector<Path> spreading_paths() {
  std::vector<Path> paths = moe_paths();
  std::erase_if(paths, [](const Path& path) { return path.device.is_host() || path.portable; });
  return paths;
}

class MoeSpreading : public Moe {};
SLUICE_ON_PATHS(MoeSpreading, spreading_paths());

TEST_P(MoeSpreading, WideExpertsWithManyRows) {
  Random random(10);
  const Layer layer(random, GetParam().pairing, 2, 160, 2048);
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan = moe_plan(operands, 4, 256);
  for (const int tokens : {256, 131}) {
    const Values expected =
        route(random, layer, random_ids(random, 4 * tokens, 2, false), 4, operands);
    plan.execute(stream(), operands);
    expect_output(operands, expected, layer);
  }
}

TEST_P(Moe, AnExpertOnAnotherRankAddsNothing) {
  Random random(2);
  expect_right(random, Layer(random, kNvfp4, 4), {0, -1, -1, -1}, 2);
  expect_right(random, Layer(random, kNvfp4, 4), {-1, -1}, 2);
}

TEST_P(Moe, TheRanksSharesOfExpertsAddUpToTheWholeLayer) {
  Random random(9);
  const Layer layer(random, kNvfp4);
  Ints ids(40 * kTopK);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.between(0, kExperts - 1));
  MoeOperands whole = layer.operands(stream());
  const Values expected = route(random, layer, ids, kTopK, whole);
  const TensorView global_ids = to_device(stream(), host_view(ids));
  const SelectRowsPlan select(stream(), {.dtype = DType::I32});

  Values sum(expected.size());
  for (const int rank : {0, 1}) {
    const auto [begin, end] = shard_range(kExperts, {.rank = rank, .ranks = 2});
    Layer own = layer;
    for (TestBank* bank : {&own.gate_up, &own.down}) {
      bank->matrices = std::vector(bank->matrices.begin() + begin, bank->matrices.begin() + end);
      bank->alphas = bank->alphas.slice(0, begin, end);
      bank->bias = bank->bias.slice(0, begin, end);
    }
    Ints table(kExperts, -1);
    std::iota(table.begin() + begin, table.begin() + end, 0);
    const TensorView own_ids = stream().allocate(DType::I32, global_ids.shape);
    select.execute(
        stream(),
        {.input = to_device(stream(), host_view(table)), .indices = global_ids, .output = own_ids});

    MoeOperands operands = own.operands(stream());
    operands.input = whole.input;
    operands.ids = own_ids.reshape(whole.ids.shape);
    operands.weights = whole.weights;
    operands.output = whole.output;
    moe_plan(operands, kTopK, whole.input.shape[0]).execute(stream(), operands);
    std::ranges::transform(sum, values_of(to_host(stream(), operands.output)), sum.begin(),
                           std::plus<>());
  }
  expect_tokens_near(sum, expected, whole.output.shape[1], layer.worst_error());
}

TEST_P(Moe, ABadIdAddsNothingAndIsReported) {
  Random random(3);
  const Layer layer(random, kNvfp4);
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan = moe_plan(operands, kTopK, 200);
  for (const int tokens : {1, 16, 200}) {
    for (const int32_t bad : {kExperts, -2, std::numeric_limits<int32_t>::max()}) {
      Ints ids = random_ids(random, tokens * kTopK, kExperts, false);
      ids.back() = bad;
      const Values expected = route(random, layer, ids, kTopK, operands);
      plan.execute(stream(), operands);
      EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::MatrixIndex));
      expect_output(operands, expected, layer);
    }
  }
}

TEST_P(Moe, GateAndUpKeepTheirOwnGlobalScales) {
  const auto ones = [](int64_t n, int64_t k, double global) {
    return std::vector<MatrixView>(2,
                                   {NVFP4, generate_bytes({n, k / 2}, [](int64_t) { return 0x22; }),
                                    generate_bytes({n, k / 16}, [](int64_t) { return 0x38; }),
                                    filled(DType::F32, {}, global)});
  };
  const MoeOperands operands{
      .input = to_device(stream(), filled(DType::BF16, {1, 128}, 1)),
      .ids = to_device(stream(), host_view(Ints{1}).reshape({1, 1})),
      .weights = to_device(stream(), filled(DType::F32, {1, 1}, 1)),
      .gate_up = pack_bank(stream(), {ones(32, 128, 0.001), ones(32, 128, 0.01)},
                           {.gating = Gating::Halves}),
      .down = pack_bank(stream(), ones(128, 32, 1)),
      .output = stream().allocate(DType::BF16, {1, 128})};
  moe_plan(operands, 1, 1).execute(stream(), operands);
  const double expected = 32 * 0.128 / (1 + std::exp(-0.128)) * 1.28;
  EXPECT_THAT(values_of(to_host(stream(), operands.output)),
              testing::Each(testing::DoubleNear(expected, expected / 128)));
}

TEST_P(Moe, TakesOddWidthsInterleavedRowsAndAClampedGate) {
  Random random(4);
  Layer layer(random, {BF16, DType::BF16}, 40, 203, 77);
  layer.gate_up.gating = Gating::Interleaved;
  layer.gate = {GateFunction::ClampedSwiGLU, 1.5};
  expect_right(random, layer, random_ids(random, 4 * 11, 40, false), 11);
}

TEST_P(Moe, AddsAResidualAndMayWriteOverItsInput) {
  Random random(5);
  const Layer layer(random, kNvfp4);
  MoeOperands operands = layer.operands(stream());
  Values expected =
      route(random, layer, random_ids(random, 16 * kTopK, kExperts, false), kTopK, operands);
  std::ranges::transform(expected, values_of(to_host(stream(), operands.input)), expected.begin(),
                         std::plus());
  operands.output = operands.residual = operands.input;
  moe_plan(operands, kTopK, 200).execute(stream(), operands);
  expect_output(operands, expected, layer);
}

TEST_P(Moe, AddsASharedExpertTimesTheSigmoidOfItsGate) {
  // A token has two blocks of the sum, and ends inside a fragment.
  constexpr int64_t kHidden = 1029;
  Random random(13);
  const Layer layer(random, {BF16, DType::BF16}, 2, kHidden, 16);
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan(stream(), {.gate_up = operands.gate_up.spec(),
                                .down = operands.down.spec(),
                                .top_k = 2,
                                .max_tokens = 5,
                                .portable = GetParam().portable,
                                .shared_expert = true});
  const TensorView gate = generate(DType::BF16, {kHidden}, [&](int64_t i) {
    return i < 1024 ? random.between(-4, 4) / 64.0 : 0.5;
  });
  const Values gates = values_of(gate);
  for (const auto& [is_gated, overwrites_input] :
       {std::pair{false, false}, {true, false}, {true, true}}) {
    Values expected = route(random, layer, {0, 1, -1, -1, 1, -1}, 2, operands);
    const Values input = values_of(to_host(stream(), operands.input));
    const TensorView shared = random.normal(DType::BF16, {3, kHidden});
    const Values terms = values_of(shared);
    for (int64_t first = 0; first < 3 * kHidden; first += kHidden) {
      const double logit = std::inner_product(gates.begin(), gates.end(), &input[first], 0.0);
      const double weight = is_gated ? 1 / (1 + std::exp(-logit)) : 1;
      for (int64_t i = first; i < first + kHidden; ++i) expected[i] += weight * terms[i];
    }
    operands.output = operands.shared_output = to_device(stream(), shared);
    if (overwrites_input) operands.output = operands.input;
    if (is_gated) operands.shared_gate = to_device(stream(), gate);
    plan.execute(stream(), operands);
    expect_output(operands, expected, layer);
  }
  operands.shared_output = {};
  EXPECT_THAT([&] { plan.execute(stream(), operands); },
              refuses("shared_output: expected bf16[3, 1029], got none"));
}

TEST_P(Moe, ASharedGateSeesTheInputThatTheKernelsBeforeItWrote) {
  Random random(14);
  const Layer layer(random, kNvfp4);
  const RmsNormPlan norm(stream(), {.k = 224, .max_rows = 200});
  MoeOperands operands = layer.operands(stream());
  const MoePlan plan(stream(), {.gate_up = operands.gate_up.spec(),
                                .down = operands.down.spec(),
                                .top_k = kTopK,
                                .max_tokens = 200,
                                .portable = GetParam().portable,
                                .shared_expert = true});
  operands.shared_gate = to_device(stream(), random.normal(DType::BF16, {224}));
  for (const int tokens : {1, 16, 200}) {
    if (tokens > 1 && stream().device().is_host()) break;  // Only a GPU has a path for each.
    route(random, layer, random_ids(random, tokens * kTopK, kExperts, false), kTopK, operands);
    operands.shared_output = operands.input;
    const TensorView start = random.normal(DType::BF16, {tokens, 224});
    const auto run = [&](bool dependent) {
      set_dependent_launch(dependent);
      const Graph graph = stream().capture([&] {
        for (int depth = 0; depth < 4; ++depth) {
          norm.execute(stream(), {.input = operands.output, .output = operands.input});
          plan.execute(stream(), operands);
        }
      });
      stream().copy_blocking(operands.output, start);
      graph.launch(stream());
      return values_of(to_host(stream(), operands.output));
    };
    const Values plain = run(false);
    EXPECT_TRUE(run(true) == plain) << tokens << " tokens";
  }
}

TEST_P(Moe, OneGraphServesChangingRoutesFromADirtyWorkspace) {
  Random random(6);
  for (const Pairing pairing : {kNvfp4, {FP8Block, DType::E4M3}}) {
    const Layer layer(random, pairing);
    for (const int tokens : {1, 50, 200}) {
      MoeOperands captured = layer.operands(stream());
      route(random, layer, Ints(tokens * kTopK), kTopK, captured);
      captured.ids = stream().allocate(DType::I32, {tokens, kTopK});
      // The pool hands this memory to the plan.
      stream().fill_bytes(stream().allocate(DType::U8, {32 << 20}), 0xFF);
      const MoePlan plan = moe_plan(captured, kTopK, 200);
      const Graph graph = stream().capture([&] { plan.execute(stream(), captured); });
      for (const bool skewed : {false, true, false}) {
        const Ints ids = random_ids(random, tokens * kTopK, kExperts, skewed);
        stream().copy_blocking(captured.ids, host_view(ids).reshape(captured.ids.shape));
        graph.launch(stream());
        expect_output(captured,
                      layer.expected(to_host(stream(), captured.input), ids,
                                     values_of(to_host(stream(), captured.weights))),
                      layer);
      }
    }
  }
}

TEST_P(Moe, RoutedLayersGiveTheSameBitsWithAndWithoutDependentLaunch) {
  Random random(7);
  const Layer layer(random, kNvfp4);
  const RoutingPlan routing(stream(), {.experts = kExperts, .top_k = kTopK});
  for (const int tokens : {1, 16, 200}) {
    MoeOperands operands = layer.operands(stream());
    const TensorView start = random.normal(DType::BF16, {tokens, 224});
    operands.input = operands.output = stream().allocate(start.dtype, start.shape);
    operands.ids = stream().allocate(DType::I32, {tokens, kTopK});
    operands.weights = stream().allocate(DType::F32, {tokens, kTopK});
    const MoePlan plan = moe_plan(operands, kTopK, 200);
    const auto run = [&](bool dependent) {
      set_dependent_launch(dependent);
      const Graph graph = stream().capture([&] {
        for (int depth = 0; depth < 6; ++depth) {
          const TensorView logits =
              operands.input.slice(1, depth * kExperts, (depth + 1) * kExperts);
          routing.execute(stream(),
                          {.logits = logits, .ids = operands.ids, .weights = operands.weights});
          plan.execute(stream(), operands);
        }
      });
      stream().copy_blocking(operands.input, start);
      graph.launch(stream());
      return values_of(to_host(stream(), operands.output));
    };
    const Values plain = run(false);
    EXPECT_TRUE(run(true) == plain) << tokens << " tokens";
  }
}

class MoeOnGpu : public OnGpu {};

TEST_F(MoeOnGpu, DecodeTakesAtMostThreeLaunches) {
  Random random(8);
  for (const Pairing pairing :
       {kNvfp4, {NVFP4, DType::E2M1}, {FP8, DType::E4M3}, {FP8Block, DType::E4M3}}) {
    MoeOperands operands = Layer(random, pairing).operands(stream());
    MoeSpec spec{operands.gate_up.spec(), operands.down.spec(), kTopK, 200};
    spec.quantized_input = spec.given_inner_scale = pairing.format == FP8;
    const MoePlan plan(stream(), spec);
    for (const int tokens : {1, 128}) {
      operands.input = operands.output = stream().allocate(DType::BF16, {tokens, 224});
      operands.ids = stream().allocate(DType::I32, {tokens, kTopK});
      operands.weights = stream().allocate(DType::F32, {tokens, kTopK});
      if (spec.quantized_input) {
        operands.quantized_input = {FP8, stream().allocate(DType::E4M3, {tokens, 224}),
                                    stream().allocate(DType::F32, {1})};
        operands.inner_scale = 1;
      }
      size_t nodes = 0;
      std::ignore = stream().capture([&] {
        plan.execute(stream(), operands);
        CUstreamCaptureStatus status{};
        CUgraph graph = nullptr;
        SLUICE_CU(cuStreamGetCaptureInfo, static_cast<CUstream>(stream().native_handle()), &status,
                  nullptr, &graph, nullptr, nullptr, nullptr);
        SLUICE_CU(cuGraphGetNodes, graph, nullptr, &nodes);
      });
      EXPECT_LE(nodes, 3) << pairing;
    }
  }
}

TEST_F(MoeOnGpu, AGateWritesBlockFp8WithTheBitsOfAQuantizingPass) {
  constexpr int64_t kTokens = 4096, kFew = 50, kHidden = 1024;
  Random random(16);
  for (const int64_t inner : {320, 736}) {
    const Layer layer(random, {FP8Block, DType::E4M3}, 32, kHidden, inner);
    MoeOperands operands = layer.operands(stream());
    const MoePlan plan(stream(), {.gate_up = operands.gate_up.spec(),
                                  .down = operands.down.spec(),
                                  .top_k = 4,
                                  .max_tokens = kTokens,
                                  .batch_invariant = true});
    if (context().properties().compute_capability != 90) GTEST_SKIP() << "needs Hopper";
    ASSERT_THAT(plan.describe(kTokens), testing::HasSubstr("to FP8"));
    ASSERT_THAT(plan.describe(kFew), testing::Not(testing::HasSubstr("to FP8")));
    const TensorView input = to_device(stream(), random.normal(DType::BF16, {kTokens, kHidden}));
    const TensorView ids = to_device(
        stream(), host_view(random_ids(random, 4 * kTokens, 32, false)).reshape({kTokens, 4}));
    const auto outputs = [&](int64_t call_tokens) {
      const TensorView all = stream().allocate(DType::BF16, input.shape);
      for (int64_t first = 0; first < kTokens; first += call_tokens) {
        const int64_t end = std::min(first + call_tokens, kTokens);
        operands.input = input.slice(0, first, end);
        operands.ids = ids.slice(0, first, end);
        operands.weights = to_device(stream(), filled(DType::F32, {end - first, 4}, 0.25));
        operands.output = all.slice(0, first, end);
        plan.execute(stream(), operands);
      }
      return values_of(to_host(stream(), all));
    };
    EXPECT_TRUE(outputs(kTokens) == outputs(kFew)) << inner;
  }
}

TEST_F(MoeOnGpu, OffsetsPastTwoToThe31MatchASmallRun) {
  constexpr int64_t kTokens = 56'000, kSmall = 7, kHidden = 7168, kChosen = 8;
  Random random(9);
  const Layer layer(random, kNvfp4, 16, kHidden, 32);
  const TensorView input = random.normal(DType::BF16, {kSmall, kHidden});
  Ints ids = random_ids(random, kSmall * kChosen, 16, false);
  std::ranges::replace(ids, -1, 15);
  MoeOperands operands = layer.operands(stream());
  operands.input = repeat_rows(stream(), input, kTokens);
  operands.ids = repeat_rows(stream(), host_view(ids).reshape({kSmall, kChosen}), kTokens);
  operands.weights = repeat_rows(stream(), filled(DType::F32, {1, kChosen}, 0.125), kTokens);
  operands.output = stream().allocate(DType::BF16, {kTokens, kHidden});
  MoePlan(stream(), {operands.gate_up.spec(), operands.down.spec(), kChosen, kTokens})
      .execute(stream(), operands);
  const Values expected = layer.expected(input, ids, Values(ids.size(), 0.125));
  for (const int64_t first : {int64_t{0}, kTokens - kSmall}) {
    expect_tokens_near(
        values_of(to_host(stream(), operands.output.slice(0, first, first + kSmall))), expected,
        kHidden, layer.worst_error());
  }
}

MoeSpec spec_of(int64_t experts, int64_t max_tokens) {
  return {{{NVFP4, 128, 256, DType::BF16, Gating::Halves}, experts},
          {{NVFP4, 256, 64}, experts},
          2,
          max_tokens};
}

TEST(MoeChecks, TheWorkspaceDoesNotGrowWithExpertsTimesTokens) {
  const Stream stream = Context::host().create_stream();
  const auto bytes = [&](int64_t experts) {
    const MoePlan plan(stream, spec_of(experts, 1000));
    return stream.context().memory_pool().statistics().used_bytes;
  };
  EXPECT_LE(bytes(1024) - bytes(8), 8 * 1024);
}

TEST(MoeChecks, BadSpecsAreRefusedByName) {
  const auto refuses = [](const std::string& text, const std::function<void(MoeSpec&)>& spoil) {
    MoeSpec spec = spec_of(8, 16);
    spoil(spec);
    EXPECT_THAT([&] { MoePlan(Context::host().create_stream(), spec); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses("gate_up: expected a bank packed with gating",
          [](MoeSpec& spec) { spec.gate_up.weight.gating = Gating::None; });
  refuses("gate_up: expected a bank packed with no gating for ReLU2",
          [](MoeSpec& spec) { spec.gate.function = GateFunction::ReLU2; });
  refuses("gate_up: expected at most 1024 experts", [](MoeSpec& spec) { spec = spec_of(1025, 1); });
  refuses("down: expected 8 x [256, 64] with no gating, got 8 x nvfp4[256, 128]",
          [](MoeSpec& spec) { spec.down.weight.k = 128; });
  refuses("down: expected a bank packed for bf16",
          [](MoeSpec& spec) { spec.down.weight.activation = DType::F16; });
  refuses("top_k: expected 1 to 32, got 0", [](MoeSpec& spec) { spec.top_k = 0; });
  refuses("max_tokens * top_k: expected 1 to 2^25",
          [](MoeSpec& spec) { spec.max_tokens = 1 << 25; });
}

TEST(MoeChecks, BadOperandsAreRefusedByName) {
  const Stream stream = Context::host().create_stream();
  Random random(10);
  MoeOperands good = Layer(random, kNvfp4, 4, 64, 32).operands(stream);
  good.input = stream.allocate(DType::BF16, {2, 64});
  good.output = filled(DType::BF16, {2, 64}, 5);
  good.ids = stream.allocate(DType::I32, {2, 2});
  good.weights = stream.allocate(DType::F32, {2, 2});
  const MoePlan plan(stream, {good.gate_up.spec(), good.down.spec(), 2, 2});
  const auto refuses = [&](const std::string& text, TensorView MoeOperands::*operand,
                           const TensorView& view) {
    MoeOperands operands = good;
    operands.*operand = view;
    EXPECT_THAT([&] { plan.execute(stream, operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses("input: expected at most 2 tokens", &MoeOperands::input,
          stream.allocate(DType::BF16, {3, 64}));
  refuses("input: expected bf16[tokens, 64], got f16", &MoeOperands::input,
          stream.allocate(DType::F16, {2, 64}));
  refuses("ids: expected i32, u32 or i64[2, 2], got f32", &MoeOperands::ids, good.weights);
  refuses("ids: expected no gaps", &MoeOperands::ids,
          stream.allocate(DType::I32, {2, 3}).slice(1, 0, 2));
  refuses("weights: expected bf16, f16 or f32[2, 2], got none", &MoeOperands::weights, {});
  refuses("down_bias: expected bf16, f16 or f32[4, 64]", &MoeOperands::down_bias, good.output);
  refuses("down_input_scale: expected none", &MoeOperands::down_input_scale, good.down_alphas);
  refuses("output: expected bf16[2, 64]", &MoeOperands::output, good.output.slice(0, 0, 1));
  EXPECT_THAT(values_of(good.output), testing::Each(5));
}

}  // namespace
}  // namespace sluice::test
